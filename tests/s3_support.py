"""A real MinIO on loopback, and variables with which nothing looks for keys or hosts elsewhere."""

import contextlib
import os
import shutil
import subprocess
import uuid

import httpx
import pytest

from live_support import Restartable, eventually, free_port

KEY, SECRET = "coldrank-test", "s3-secret-5d1b"


class Minio(Restartable):
    """For the length of a `with` block. It skips the test where there is none."""

    def __init__(self, folder):
        pytest.importorskip("boto3", reason="boto3 is not installed")
        if not shutil.which("minio"):
            pytest.skip("minio is not installed")
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"

    def start(self):
        variables = {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",  # as does --quiet, this keeps it from asking its makers for a newer release
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        command = ["minio", "server", "--quiet", "--address", self.address, str(self.folder / "data")]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        eventually(self._answers)
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{self.address}/minio/health/cluster", trust_env=False).is_success

    def new_bucket(self, monkeypatch):
        """Points this process and its children at the server. Returns the bucket's URL."""
        import boto3

        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        variables = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "BOTO_CONFIG": os.devnull,
            "XDG_STATE_HOME": str(self.folder / "learners"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if not hasattr(self, "client"):
            self.client = boto3.Session().client("s3")
        self.bucket = uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.bucket)
        return f"s3://{self.bucket}"

    def names(self):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())]

    def put(self, key, body):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=body)
