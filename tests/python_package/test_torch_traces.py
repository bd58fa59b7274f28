# SPDX-License-Identifier: GPL-2.0
"""gmm trace on what this PyTorch writes, and its resident peak against the profiler's."""

import contextlib
import gc
import json
import subprocess
from collections import Counter

import pytest
import torch
from conftest import BUILD
from torch import nn
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile, record_function


def gmm_trace(*args):
    return json.loads(subprocess.check_output([BUILD / "bin/gmm", "trace", *args, "--json"]))


@contextlib.contextmanager
def observed(path):
    observer = ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    try:
        yield
    finally:
        observer.stop()
        observer.unregister_callback()


def fixed_nodes(path):
    gmm_trace("fix", path, path)
    return sorted(json.loads(path.read_text())["nodes"], key=lambda node: node["id"])


def mlp(width, batch):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    net, x, y = nn.Sequential(*layers), torch.randn(batch, width), torch.randn(batch, width)
    return net, lambda: nn.functional.mse_loss(net(x), y)


def language_model():
    block = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    net = nn.Sequential(nn.Embedding(500, 64), block, nn.Linear(64, 500))
    ids = torch.randint(500, (4, 32))
    return net, lambda: nn.functional.cross_entropy(net(ids).flatten(0, 1), ids.flatten())


MODELS = {"wide": lambda: mlp(256, 8), "tall": lambda: mlp(32, 2048), "lm": language_model}


@pytest.mark.parametrize(("optimizer", "warm"), [("SGD", True), ("AdamW", True), ("AdamW", False)])
@pytest.mark.parametrize("model", MODELS)
def test_the_resident_peak_is_within_5_percent_of_the_profilers(tmp_path, model, optimizer, warm):
    def step():
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        net, forward = MODELS[model]()
        optimizer = getattr(torch.optim, optimizer)(net.parameters(), lr=0.01)
        if warm:
            step()
        with observed(tmp_path / "et.json"), record_function("measured"):
            step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "measured")
    held = peak = 0
    for event in events:
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held) if event.start_ns() >= start else held

    report = gmm_trace("stats", tmp_path / "et.json")
    assert report["resident_peak_bytes"] == pytest.approx(peak, rel=0.05)
    for totals in report["resident_by_phase"], report["resident_by_operator"]:
        assert sum(total["bytes"] for total in totals) == report["resident_peak_bytes"]
    if model == "wide":
        phase = "backward" if isinstance(optimizer, torch.optim.SGD) else "optimizer"
        assert report["resident_peak_phase"] == phase


class Cosines(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.full((4,), float(index)).cos()


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize("workers", [1, 3])
def test_a_data_loaders_workers_are_left_out(tmp_path, workers):
    net = nn.Linear(4, 2)
    loader = torch.utils.data.DataLoader(
        Cosines(), batch_size=8, num_workers=workers, multiprocessing_context="fork"
    )
    with observed(tmp_path / "et.json"):
        for x in (batch for _ in range(2) for batch in loader):
            net(x).sum().backward()
    assert "aten::cos" in (tmp_path / "et.json").read_text()
    nodes = fixed_nodes(tmp_path / "et.json")
    names = Counter(node["name"] for node in nodes)
    assert (names["aten::linear"], names["AddmmBackward0"], names["aten::cos"]) == (12, 12, 0)
    ids = {node["id"] for node in nodes}
    assert len(ids) == len(nodes) and {node["ctrl_deps"] for node in nodes} <= ids


def test_any_annotation_keeps_its_name(tmp_path):
    names = ['a"b', "c:\\", 'x", "id": "y', '{"inputs": [1]}', "a\n}", 'x", "ctrl_deps": 1', "é"]
    with observed(tmp_path / "et.json"):
        for name in names:
            with record_function(name):
                pass
    assert [node["name"] for node in fixed_nodes(tmp_path / "et.json")[2:]] == names
