# SPDX-License-Identifier: GPL-2.0
"""Saves through FUSE mounts of the S3 server."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest
from libgmm.numpy import load_file, save_file
from s3_server import rclone_options
from sample import TENSORS, check

MODEL = {name: TENSORS[name] for name in ("large.0", "small.000", "small.001")}


def mount_command(kind, rclone, port, bucket, directory):
    if kind == "s3fs":
        options = f"url=http://127.0.0.1:{port},use_path_request_style,endpoint=us-east-1,tmpdir={directory.parent}"
        return ["s3fs", bucket, directory, "-f", "-o", options]
    return [rclone, "mount", f":s3:{bucket}", directory, *rclone_options(port)]


@contextlib.contextmanager
def mounted(command, directory):
    for program in command[0], "fusermount3":
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    directory.mkdir()
    probe = ["unshare", "--mount", "true"] if os.getuid() == 0 else ["true"]
    if not os.access("/dev/fuse", os.R_OK | os.W_OK) or subprocess.run(probe).returncode:
        pytest.skip("this user may not mount FUSE file systems")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as daemon:
        try:
            deadline = time.monotonic() + 30
            while not os.path.ismount(directory):
                assert daemon.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            yield
        finally:
            if subprocess.run(["fusermount3", "-uz", directory]).returncode:
                daemon.kill()


@pytest.mark.parametrize("kind", ["s3fs", "rclone"])
def test_saves_leave_only_their_objects(kind, rclone, s3_port, root, tmp_path, gmm, monkeypatch):
    bucket, mount = root / f"saved-{kind}", tmp_path / "mount"
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{s3_port}")
    (bucket / "sharded").mkdir(parents=True)
    (bucket / "sharded/config.json").write_text("{}")
    with mounted(mount_command(kind, rclone, s3_port, bucket.name, mount), mount):
        for step in range(2):
            model = {name: tensor + step for name, tensor in MODEL.items()}
            save_file(model, mount / "one.safetensors")
            save_file(model, mount / "sharded", shard_size=1 << 20)
        # A conversion that fails leaves nothing either.
        save_file({"a": MODEL["small.000"] * 1e30}, tmp_path / "huge")
        gmm("convert", "--dtype=f16", tmp_path / "huge", mount / "failed.safetensors", status=1)
        gmm("convert", mount / "sharded", mount / "converted.safetensors")
        check(load_file(mount / "one.safetensors"), model)

    objects = {str(path.relative_to(bucket)) for path in bucket.rglob("*") if path.is_file()}
    shards = {name for name in objects if name.startswith("sharded/model-")}
    assert len(shards) == 2 and objects - shards == {
        "one.safetensors",
        "converted.safetensors",
        "sharded/config.json",
        "sharded/model.safetensors.index.json",
    }
    for key in "one.safetensors", "converted.safetensors", "sharded":
        check(load_file(f"s3://{bucket.name}/{key}"), model)
