"""The paths that the Ray application hands to its replicas, which run in other working folders."""

from coldrank.cluster.settings import ClusterSettings
from coldrank.s3 import described


def test_local_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ClusterSettings(bundle="models", state="state").anchored()
    assert (settings.bundle, settings.state) == (tmp_path / "models", str(tmp_path / "state"))


def test_urls_stay_as_they_are():
    settings = ClusterSettings(bundle="s3://bucket/models", state="redis://redis/0").anchored()
    assert (described(settings.bundle), settings.state) == ("s3://bucket/models", "redis://redis/0")
