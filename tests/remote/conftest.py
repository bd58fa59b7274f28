# SPDX-License-Identifier: GPL-2.0
"""Every server here is on 127.0.0.1, and every client is pointed at one. See ./run."""

import os
import subprocess
import sys
import textwrap

import pytest
from programs import BUILD, TOP, runner

os.environ["GMM_DEVICE"] = "host"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GMM_LIBRARY"] = str(BUILD / "lib/libgmm.so")
os.environ["PYTHONPATH"] = str(TOP / "libgmm/python")
sys.path[:0] = [os.environ["PYTHONPATH"], str(TOP / "tools/bench")]

import libgmm.numpy  # noqa: E402
import s3_server  # noqa: E402
from sample import TENSORS  # noqa: E402
from servers import Server  # noqa: E402


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    """S3's endpoint is a server that has nothing, until a test names another."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GMM_REMOTE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GMM_SHARED_DIR", str(tmp_path / "shared-cache"))
    with Server(tmp_path / "nothing") as empty:
        for name, value in s3_server.client_environment(empty.url).items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Has a bucket with the sample as one file, and as shards."""
    root = tmp_path_factory.mktemp("objects")
    (root / "bucket").mkdir()
    libgmm.numpy.save_file(TENSORS, root / "bucket/one.safetensors")
    libgmm.numpy.save_file(TENSORS, root / "bucket/sharded", shard_size=6 << 20)
    return root


@pytest.fixture
def server(root):
    with Server(root) as server:
        yield server


@pytest.fixture(scope="session")
def rclone():
    return os.environ.get("GMM_TEST_RCLONE") or pytest.skip("tests/remote/run installs rclone")


@pytest.fixture
def s3_port(rclone, root):
    """The server lists a directory only once, so make a test's files before its first request."""
    with s3_server.serve(rclone, root) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """A proxy in front of the S3 server."""
    with Server(s3_port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
        yield proxy


@pytest.fixture
def gmm():
    """Runs the command in the environment of the moment."""
    build = TOP / os.environ.get("GMM_TEST_COMMANDS", BUILD)
    return lambda *args, **options: runner("bin/gmm", "host", build)(*args, **options)


@pytest.fixture
def python():
    def run(script, *args, **env):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
        done = subprocess.run(
            command, env=os.environ | env, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
