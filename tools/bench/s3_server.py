# SPDX-License-Identifier: MIT
"""A real S3 server on loopback, which checks signatures. tests/remote uses it too."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

KEY_ID, SECRET = "AKIAGMMLOOPBACK", "gmm/loopback+secret"
START_SECONDS = 60


def client_environment(endpoint: str) -> dict[str, str]:
    """Keeps every kind of client from contacting anything else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }


def rclone_options(port: int) -> list[str]:
    """For rclone as a client."""
    keys = f"--s3-access-key-id={KEY_ID}", f"--s3-secret-access-key={SECRET}"
    return ["--config=", "--s3-provider=Rclone", f"--s3-endpoint=http://127.0.0.1:{port}", *keys]


@contextlib.contextmanager
def serve(rclone: str, root: Path, *options: str) -> Iterator[int]:
    """Gives the port. Each directory in `root` is a bucket."""
    command = [rclone, "serve", "s3", str(root), "--addr=127.0.0.1:0", "--config=", *options]
    with tempfile.NamedTemporaryFile("a") as log:
        server = subprocess.Popen([*command, f"--auth-key={KEY_ID},{SECRET}"], stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (port := re.search(r"//127\.0\.0\.1:(\d+)/", Path(log.name).read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"rclone did not start: {Path(log.name).read_text()}")
                time.sleep(0.02)
            yield int(port[1])
        finally:
            server.kill()
            server.wait()
