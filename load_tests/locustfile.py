"""locust -f load_tests/locustfile.py --headless -u 8 -r 8 -t 10s --host http://127.0.0.1:8000 --bundle BUNDLE"""

from coldrank.bench.locust.user import ScoreUser

__all__ = ["ScoreUser"]
