"""A server whose workers cannot start ends with the cause."""

import subprocess
import sys

import pytest

# A worker imports the main module again, and so it can be made to fail there. The first import is the server's own,
# and the second is that of the process which tries the model.
MAIN = """
import os, sys
from pathlib import Path
with open(log := Path(__file__).with_name("imports"), "a") as imports:
    imports.write("x")
if log.stat().st_size > {healthy}:
    {failure}
if __name__ == "__main__":
    from coldrank.cli import main
    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("healthy", "failure", "cause", "most_imports"),
    [
        (1, "os.chdir('/no/such/home')", "the process that loads the model ended with status 1", 2),
        (2, "os.chdir('/no/such/home')", "3 workers in a row failed to start; the last ended with status 1", 8),
        (2, "os.kill(os.getpid(), 9)", "the last was killed, which often means that memory ran out", 8),
    ],
)
def test_it_exits_and_says_why(tmp_path, bundle_path, healthy, failure, cause, most_imports):
    (main := tmp_path / "main.py").write_text(MAIN.format(healthy=healthy, failure=failure))
    command = [sys.executable, main, "serve", bundle_path, "--workers", "2", "--port", "0", "--drain-s", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]
    assert ("/no/such/home" in done.stderr) == ("chdir" in failure)
    assert (tmp_path / "imports").stat().st_size <= most_imports
