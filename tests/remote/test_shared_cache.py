# SPDX-License-Identifier: GPL-2.0
"""The shared cache serves URLs, and never their old bytes."""

import io
import json

import pytest
from libgmm.numpy import load_file, save, save_file
from sample import BYTES, TENSORS, check
from servers import Server

import libgmm

LARGE = {"a": TENSORS["large.0"]}


def test_a_hit_fetches_only_headers(s3, gmm):
    check(load_file("s3://bucket/sharded", shared="require"))
    s3.sent.clear()
    check(load_file("s3://bucket/sharded/", shared="require"))
    with libgmm.safe_open("s3://bucket/sharded", "np", shared="require") as file:
        check(file.get_tensors())
    assert sum(s3.sent) < BYTES / 8
    gmm("cache", "prune")
    assert b"s3://bucket/sharded/" in gmm("cache", "ls").stdout
    gmm("cache", "rm", "s3://bucket/sharded")
    assert b"s3://" not in gmm("cache", "ls").stdout


def test_a_changed_object_is_a_miss(tmp_path):
    path = tmp_path / "model.safetensors"
    with Server(tmp_path) as server:
        for last in 1, 2:
            tensors = {"a": LARGE["a"].copy()}
            tensors["a"][-1, -1] = last
            save_file(tensors, path, checksums=False)
            check(load_file(server.url, shared="require"), tensors)


def test_a_changed_index_is_a_miss(tmp_path):
    shards = {name: {"a": TENSORS[f"small.00{name}"], name: TENSORS["empty"]} for name in "01"}
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    with Server(tmp_path) as server:
        for name in shards:
            index = {"weight_map": {"a": name, "0": "0", "1": "1"}}
            (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
            expected = shards["0"] | shards["1"] | shards[name]
            check(load_file(server.url, shared="require"), expected)


def test_without_an_etag_it_is_bypassed(server):
    def answer(request):
        reply = server.honest(request)
        reply.headers.pop("etag")
        return reply

    server.answer = answer
    with pytest.warns(RuntimeWarning, match="no strong ETag"):
        check(load_file(server.url + "/bucket/one.safetensors", shared=True))


def test_a_file_object_bypasses_it():
    with pytest.warns(RuntimeWarning, match="only a path"):
        check(load_file(io.BytesIO(save(LARGE)), shared=True), LARGE)
    with pytest.raises(libgmm.Error, match="only a path"):
        load_file(io.BytesIO(save(LARGE)), shared="require")
