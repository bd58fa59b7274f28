# SPDX-License-Identifier: GPL-2.0
"""Runs the examples in Python, all in one process, since PyTorch takes seconds to import.

It reads a line of JSON for each, and answers with one: what went wrong, or "". A fixture gives an
example its variables, yields while it runs, and then checks the result.
"""

import ast
import contextlib
import io
import json
import os
import sys
import traceback
import types

import libgmm.torch
import torch
from libgmm.torch import cudagraphs

import libgmm


def drop_in(v):
    yield
    assert v.load_file("model.safetensors")["norm.weight"][5] == 5


def round_trip(v):
    yield
    assert v.tensors["weight"].tolist() == [[1] * 3] * 2


def sliced(v):
    yield
    assert v.tensors["weight"].shape == (8, 6) and v.corners.tolist() == [[1, 1]] * 2


def mapped(v):
    yield
    assert v.columns.tolist() == [[1, 1]] * 8 and v.columns.stride() == (6, 1)


def training(v):
    yield
    # The snapshot is from before the optimiser's first step.
    assert v.state["step"] == 100 and not v.state["optimiser"]["state"] and v.optimiser.state


def registered(v):
    yield
    assert v.config == v.Config(12)


def graph(v):
    yield
    v.x.fill_(257)
    v.graph.launch()
    assert v.y.tolist() == [256] * 8


def cast(v):
    yield
    assert torch.equal(v.y, v.x @ v.weight.to(torch.bfloat16))


def fused(v):
    yield
    assert v.fused.flatten().tolist() == [*range(16, 32)] * 2


def streamed(v):
    v.parameters = {"down.weight": torch.empty(4, 4), "norm.weight": torch.empty(1024)}
    yield
    assert v.parameters["down.weight"][1].tolist() == [12, 13, 14, 15]
    assert v.parameters["norm.weight"][5] == 5


def verified(v):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        yield
    assert "no checksums" in said.getvalue()


@contextlib.contextmanager
def one_rank():
    store = torch.distributed.FileStore("store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def group(v):
    with one_rank():
        yield
    assert v.weights["up.weight"].flatten().tolist() == [*range(16)] and len(v.weights) == 5


def distributed(v):
    v.model = torch.nn.ModuleDict({"up": torch.nn.Linear(4, 8, bias=False)})
    with one_rank():
        yield
    assert v.model.up.weight.flatten().tolist() == [*range(32)]
    assert os.path.exists("step-100/manifest.safetensors")
    assert os.path.exists("for-pytorch/.metadata")


def slices(v):
    with one_rank():
        yield
    assert v.weights["up.weight"].shape == (8, 4)


def look_up_names(tree, variables):
    """For an example that cannot run: runs its imports, and checks the names that it uses."""
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "example", "exec"), variables)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in variables:
            getattr(variables[node.value.id], node.attr)


def run(text, fixture, directory):
    os.chdir(directory)
    v = types.SimpleNamespace(torch=torch, libgmm=libgmm, cudagraphs=cudagraphs)
    if not fixture:
        look_up_names(ast.parse(text), vars(v))
        return
    with contextlib.contextmanager(globals()[fixture])(v):
        exec(text, vars(v))


answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    try:
        run(**json.loads(line))
        answer = ""
    except Exception:
        answer = traceback.format_exc()
    print(json.dumps(answer), file=answers, flush=True)
