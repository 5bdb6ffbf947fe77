"""A real S3 server on loopback: SeaweedFS where ``weed`` is on PATH, else moto's.

Import the ``s3`` and ``s3_server`` fixtures into a conftest, and run ranks through ``with_environment``.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

import pytest

HOST = "127.0.0.1"
KEY, SECRET = "stagewise-test", "dummy-secret-key"
BUCKET = "runs"


class S3Server:
    def __init__(self, folder):
        ports = _free_ports(8)
        self.endpoint = f"http://{HOST}:{ports[0]}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }
        self._folder = folder

        moto = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(ports[0])]
        command = _weed_command(folder, ports) if shutil.which("weed") else moto
        with open(folder / "log", "wb") as log:
            environment = os.environ | self.environment
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)

    def wait_until_ready(self):
        import botocore.config
        import botocore.session

        config = botocore.config.Config(retries={"total_max_attempts": 3}, read_timeout=10, proxies={})
        with environment_set(self.environment):
            self.client = botocore.session.get_session().create_client("s3", endpoint_url=self.endpoint, config=config)
        deadline = time.monotonic() + 120
        while True:
            try:
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
                return
            except Exception as error:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log = (self._folder / "log").read_text()[-2000:]
                    raise RuntimeError(f"the S3 server did not start:\n{log}") from error
                time.sleep(0.2)

    def stop(self):
        self.process.kill()
        self.process.wait()


@dataclass
class Prefix:
    """One test's own place in the bucket, seen through a client that is not the product's."""

    server: S3Server
    key: str

    @property
    def url(self):
        return f"s3://{BUCKET}/{self.key}"

    @property
    def environment(self):
        return self.server.environment

    def files(self):
        listing = self.server.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.key}/").get("Contents", [])
        return sorted(found["Key"][len(self.key) + 1 :] for found in listing if not found["Key"].endswith("/"))

    def folders(self):
        return sorted({file.partition("/")[0] for file in self.files() if "/" in file})

    def read(self, file):
        return self.server.client.get_object(Bucket=BUCKET, Key=f"{self.key}/{file}")["Body"].read()

    def write(self, file, raw):
        self.server.client.put_object(Bucket=BUCKET, Key=f"{self.key}/{file}", Body=raw)

    def delete(self, file):
        self.server.client.delete_object(Bucket=BUCKET, Key=f"{self.key}/{file}")


@contextlib.contextmanager
def environment_set(environment):
    """Point this process at the server, and at nothing else."""
    from s3fs import S3FileSystem

    from stagewise.checkpoint.storage.s3 import BoundedS3

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        for client in (S3FileSystem, BoundedS3):
            client.clear_instance_cache()  # A cached client remembers the endpoint of an earlier server.
        yield


def with_environment(environment, function, *arguments):
    """For ranks: ``pool.run(with_environment, s3.environment, function, ...)``."""
    with environment_set(environment):
        return function(*arguments)


@contextlib.contextmanager
def running_server(folder):
    server = S3Server(folder)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    with environment_set(s3_server.environment):
        yield Prefix(s3_server, f"{uuid.uuid4().hex[:8]}/run")


def _weed_command(folder, ports):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    options = {
        **dict(zip(parts, ports, strict=True)),
        "dir": folder,
        "ip": HOST,
        "ip.bind": HOST,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
    }
    return ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
