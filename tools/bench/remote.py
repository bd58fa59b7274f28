# SPDX-License-Identifier: MIT
"""Loads of a sharded model from an S3 server on loopback, with 20 ms added to each request.

Each loader has its default settings, and keeps the tensors. gmm is given the model's prefix, finds
and reads the index, and verifies checksums; runai-model-streamer is given the list of shards.
The server and the proxy share the machine's CPUs with them. io_race.py has the method.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import io_peers
import s3_server
from io_race import MIB, Contender, Model, Turn, prepare, race, ratio
from report import Ratio

DELAY = 0.02
SHARDS = 4
SECONDS = 25  # for each table


def save(turn: Turn) -> float:
    tensors = io_peers.source(turn.model.tensors, turn.model.words)
    shard_size = turn.model.bytes // SHARDS + 8 * MIB
    io_peers.module("libgmm.torch").save_file(tensors, turn.path, shard_size=shard_size)
    return 0


def table(model: Model, path: Path) -> Ratio:
    title, url = f"S3, {model.tensors:,} tensors", f"s3://{path.parent.name}/{path.name}/"
    shards = [url + each.name for each in sorted(path.glob("*.safetensors"))]

    def ours(library: Any, _: str) -> io_peers.Tensors:
        return dict(library.load_file(url))

    def theirs(library: Any, _: str) -> io_peers.Tensors:
        with library.SafetensorsStreamer() as streamer:
            streamer.stream_files(shards, owned=True)
            return dict(streamer.get_tensors())

    gmm = Contender("gmm, load_file", io_peers.loader("libgmm.torch", ours), path, required=True)
    runai = Contender("runai-model-streamer", io_peers.loader("runai-model-streamer", theirs), path)
    prepare(model, gmm.work, path)  # the server computes each ETag at its first request
    race(title, model, [gmm, runai], SECONDS)
    return ratio(f"{title}: load_file over runai", gmm, runai, 1)


def run(build: Path) -> list[Ratio]:
    print(io_peers.preload("torch", "runai-model-streamer"))
    io_peers.preload("libgmm.torch", "runai_model_streamer_s3.credentials.credentials")
    models = Model.of(512, 300), Model.of(512, 10_000)
    with tempfile.TemporaryDirectory(dir=build) as root:
        paths = [Path(root, "bench", f"model-{model.tensors}") for model in models]
        for model, path in zip(models, paths, strict=True):
            path.mkdir(parents=True)
            prepare(model, save, path)
        # The server must not read ahead of a range, nor forget the ETags that it has computed.
        options = "--buffer-size=0", "--dir-cache-time=1h"
        with s3_server.serve(os.environ["GMM_BENCH_RCLONE"], Path(root), *options) as port:
            script, pipe = Path(__file__).with_name("delay_proxy.py"), subprocess.PIPE
            command = [sys.executable, str(script), str(port), str(DELAY)]
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as proxy:
                assert proxy.stdout
                endpoint = f"http://127.0.0.1:{int(proxy.stdout.readline())}"
                os.environ.update(s3_server.client_environment(endpoint))
                os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
                return list(map(table, models, paths))
