# SPDX-License-Identifier: GPL-2.0
"""What ./run and ./serve share. vLLM finds libgmm by the entry point that pyproject.toml has."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import tomllib
from programs import BUILD, TOP

SCRATCH = Path(tempfile.mkdtemp(prefix="gmm-vllm-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)


def declare_entry_points():
    groups = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["entry-points"]
    if "GMM_TEST_VLLM" in os.environ:
        groups["vllm.platform_plugins"] = {"double": "double_platform:activate"}
    (info := SCRATCH / "libgmm-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: libgmm\nVersion: 0\n")
    with open(info / "entry_points.txt", "w") as file:
        for group, entries in groups.items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)


declare_entry_points()
paths = [str(TOP / "libgmm/python"), str(SCRATCH)]
sys.path[:0] = [*paths, str(TOP / "tools/bench"), *filter(None, [os.environ.get("GMM_TEST_VLLM")])]
os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    GMM_LIBRARY=str(BUILD / "lib/libgmm.so"),
    GMM_SHARED_DIR=str(SCRATCH / "shared-cache"),
    HF_HUB_DISABLE_TELEMETRY="1",
    PYTHONPATH=os.pathsep.join(paths),
    VLLM_CACHE_ROOT=str(SCRATCH / "cache"),
    VLLM_CONFIG_ROOT=str(SCRATCH / "config"),
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)

import s3_server  # noqa: E402


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """The directory that is s3://bucket."""
    rclone = os.environ.get("GMM_TEST_RCLONE") or pytest.skip("rclone could not be installed")
    (bucket := tmp_path_factory.mktemp("objects") / "bucket").mkdir()
    with (
        s3_server.serve(rclone, bucket.parent, "--dir-cache-time=0s") as port,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3_server.client_environment(f"http://127.0.0.1:{port}").items():
            patch.setenv(name, value)
        yield bucket


@pytest.fixture(scope="session")
def flip_a_bit():
    """Damages the last tensor of a checkpoint, which a reload would reach after all the others."""

    def flip(directory):
        with open(max(directory.glob("*.safetensors")), "r+b") as file:
            file.seek(-2, os.SEEK_END)
            byte = file.read(1)[0]
            file.seek(-2, os.SEEK_END)
            file.write(bytes([byte ^ 1]))
        return directory

    return flip
