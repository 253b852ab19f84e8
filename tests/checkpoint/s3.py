"""A real S3 server on loopback, and a relay that counts and cuts one client's traffic to it."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from dataclasses import dataclass

import fsspec
import pytest

KEY, SECRET = "made-up-key", "made-up-secret"


@dataclass
class Bucket:
    port: int
    url: str

    def connect(self, port=None, secret=SECRET):
        """Points this process's s3:// at the server and at nothing else. Returns the URL."""
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1,localhost")
        os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
        fsspec.config.conf["s3"] = {
            "endpoint_url": f"http://127.0.0.1:{port or self.port}",
            "key": KEY,
            "secret": secret,
            "config_kwargs": {"retries": {"total_max_attempts": 1}},  # to fail soon
        }
        return self.url

    def files(self):
        """The size of each, by its path under the URL."""
        system, root = fsspec.core.url_to_fs(self.connect(), use_listings_cache=False)
        found = system.find(root, detail=True).items()
        return {name.removeprefix(f"{root}/"): info["size"] for name, info in found}

    def upload(self, folder):
        system, root = fsspec.core.url_to_fs(self.connect())
        # One at a time: a server that has just started may fail uploads that come together.
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            system.pipe_file(f"{root}/{path.relative_to(folder)}", path.read_bytes())


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def serve(folder):
    """Yields the port of a server that has one bucket, "runs"."""
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    command = ["weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-dir=.", "-s3", "-s3.config=keys.json", "-s3.port.iceberg=0", "-master.peers=none"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=40", "-volume.minFreeSpace=100MiB"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in zip(names, ports)]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        Bucket(ports[0], "").connect()
        system = fsspec.filesystem("s3")
        while True:
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            with contextlib.suppress(Exception):  # until all its parts have found each other
                system.makedirs("runs", exist_ok=True)
                system.pipe_file("runs/ready", bytes(1 << 20))
                break
            time.sleep(0.3)
        yield ports[0]
    finally:
        server.kill()
        server.wait()
        for path in filter(lambda path: path.suffix == ".dat", folder.iterdir()):
            path.unlink()


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    if not shutil.which("weed") or not importlib.util.find_spec("s3fs"):
        stop = pytest.fail if os.environ.get("ZEROPP_NEEDS_S3") else pytest.skip
        stop("needs s3fs, and SeaweedFS's program `weed`")
    with serve(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_port):
    return Bucket(s3_port, f"s3://runs/{uuid.uuid4().hex}")


class Relay:
    """Passes bytes between `port` and the server. Past `limit` sent bytes, it hangs up on all."""

    def __init__(self, server_port):
        self.sent = self.received = self.requests = 0
        self.limit = float("inf")
        self._server_port, self._listener = server_port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._server_port))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, outwards):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if outwards:
                    self.sent += len(data)
                    self.requests += bool(re.match(rb"(GET|HEAD|PUT|POST|DELETE) /", data))
                else:
                    self.received += len(data)
                if self.sent > self.limit:
                    break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
