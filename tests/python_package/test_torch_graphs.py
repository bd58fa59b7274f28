# SPDX-License-Identifier: GPL-2.0
"""gmm's graphs on PyTorch's tensors."""

import ctypes
import threading

import pytest
import torch
from libgmm.torch import ids
from libgmm.torch.graphs import Binding, Graph, Kernel
from libgmm.torch.memory import pin

from libgmm import Error, StaleError

N = 1 << 16


def rounding(x, y):
    """A graph that sets y to x, rounded to bf16."""

    def record(ops):
        half = ops.scratch(x.shape, torch.bfloat16)
        ops.cast(half, x)
        ops.cast(y, half)

    return Graph.capture(record, {"x": x, "y": y})


def rounded(x):
    return x.bfloat16().float()


def test_a_launch_follows_its_inputs(device):
    x, y = torch.randn(N, device=device), torch.zeros(N, device=device)
    graph = rounding(x, y)
    assert not y.any()
    for _ in range(2):
        x.normal_()
        graph.launch()
        assert torch.equal(y, rounded(x))


def test_views_inside_a_binding_and_empty_tensors_are_operands(device):
    x, none = torch.zeros(4, 4, device=device), torch.empty(0, device=device)

    def record(ops):
        ops.fill(x[0], 2.5)
        ops.copy(x[1], x[0])
        ops.cast(x[2:, 1], x[0, :2])
        ops.fill(none, 1)

    Graph.capture(record, {"x": x, "none": none}).launch()
    assert x.tolist() == [[2.5] * 4] * 2 + [[0, 2.5, 0, 0]] * 2


def test_packed_f4_is_copied_whole():
    x, y = (torch.full((2, 3), n, dtype=torch.uint8) for n in (7, 0))
    tensors = {"x": x.view(torch.float4_e2m1fn_x2), "y": y.view(torch.float4_e2m1fn_x2)}
    graph = Graph.capture(lambda ops: ops.copy(tensors["y"], tensors["x"]), tensors)
    graph.launch()
    assert y.all() and graph.bindings["y"].shape == (2, 3)


def test_a_dead_tensor_is_reported_though_its_address_is_reused(device):
    y, misses = torch.zeros(N, device=device), []
    for _ in range(100):
        x = torch.ones(N, device=device)
        graph, address = rounding(x, y), x.data_ptr()
        del x
        reuser = torch.ones(N, device=device)
        if reuser.data_ptr() == address:
            break
        misses.append(reuser)  # to fill the holes that malloc() prefers
    assert reuser.data_ptr() == address
    id = ids.id_of(reuser)
    report = rf'"x" is dead: .*test_torch_graphs.py:\d+\) was freed.* now holds storage {id:#x}'
    for attempt in (graph.check, graph.launch):
        with pytest.raises(StaleError, match=report):
            attempt()
    assert not y.any()
    graph.bind({"x": reuser})
    graph.launch()
    assert y.all()


MOVES = {
    "resize_": lambda t: t.resize_(4 * N).resize_(N),
    "set_": lambda t: t.set_(t.clone()),
    "data": lambda t: setattr(t, "data", t.clone()),
}


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "old storage lives"])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_tensor_that_has_moved_is_reported(move, shared, device):
    x, y = torch.ones(N, device=device), torch.zeros(N, device=device)
    graph, _view = rounding(x, y), x[1:] if shared else None
    move(x)
    with pytest.raises(StaleError, match="binding .x. (is dead|has moved)"):
        graph.launch()
    assert not y.any()
    graph.bind({"x": x.fill_(2)})
    graph.launch()
    assert y.sum() == 2 * N


def test_a_move_under_a_temporary_view_and_a_change_of_layout_are_reported():
    x, y = torch.ones(4, 4), torch.zeros(4, 4)
    graph = rounding(x.detach(), y)
    graph.launch()
    x.share_memory_()
    with pytest.raises(StaleError, match='binding "x" is dead'):
        graph.launch()
    graph.bind({"x": x})
    x.t_()
    with pytest.raises(StaleError, match="binding 'x' has moved"):
        graph.launch()


def test_binding_is_all_or_nothing():
    x, y, other = torch.ones(8), torch.zeros(8), torch.zeros(8)
    graph = rounding(x, y)
    with pytest.raises(ValueError, match=r'"x".*takes F32\[8\], not F32\[9\]'):
        graph.bind({"y": other, "x": torch.ones(9)})
    with pytest.raises(Error, match='"z".*no such binding'):
        graph.bind({"z": other})
    with pytest.raises(ValueError, match="overlap"):
        graph.bind({"y": x})
    graph.bind({"z": None}, ignore_extra=True)
    graph.launch()
    assert y.all() and not other.any()


def test_a_launch_is_a_write_in_place_for_autograd():
    x, y = torch.ones(8), torch.zeros(8)
    graph, weight = rounding(x, y.detach()), torch.ones(8, requires_grad=True)
    reads_x, reads_y = (weight * x).sum(), (weight * y).sum()
    graph.launch()
    reads_x.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        reads_y.backward()


def test_inference_mode(device):
    outside = torch.zeros(8, device=device)
    with torch.inference_mode():
        x, y = torch.ones(8, device=device), torch.zeros(8, device=device)
        graph = rounding(x, y)
        graph.launch()
        graph.bind({"y": outside})
        graph.launch()
    assert y.all() and outside.all() and outside._version == 1


def test_a_file_is_bound_by_name(tmp_path, device):
    rounding(torch.ones(8, device=device), torch.ones(8, device=device)).save(tmp_path / "graph")
    graph = Graph.load(tmp_path / "graph", device)
    assert graph.bindings == {
        "x": Binding(dtype=torch.float32, shape=(8,), strides=(1,), role="input", written=False),
        "y": Binding(dtype=torch.float32, shape=(8,), strides=(1,), role="output", written=True),
    }
    x, y = torch.randn(8, device=device), torch.zeros(8, device=device)
    graph.bind({"y": y})
    with pytest.raises(StaleError, match='binding "x" is not bound'):
        graph.launch()
    graph.bind({"x": x})
    graph.launch()
    assert torch.equal(y, rounded(x))


def test_a_kernel_is_recorded_saved_and_found_again(tmp_path):
    floats = ctypes.POINTER(ctypes.c_float)

    class Args(ctypes.Structure):
        _fields_ = [("y", floats), ("a", ctypes.c_float), ("x", floats)]

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(Args), ctypes.c_uint64, ctypes.c_uint64)
    def axpy(args, begin, end):
        for at in range(begin, end):
            args[0].y[at] += args[0].a * args[0].x[at]

    kernel = Kernel("axpy", Args, reads={"x": torch.float}, writes={"y": torch.float}, host=axpy)
    tensors = {"x": torch.arange(4.0), "y": torch.ones(4)}
    with pytest.raises(TypeError, match="takes .*'a'"):
        Graph.capture(lambda ops: ops.launch(kernel, 4, **tensors), tensors)
    graph = Graph.capture(
        lambda ops: ops.launch(kernel, 4, a=2, **tensors), tensors, roles={"y": "state"}
    )
    graph.save(tmp_path / "graph")
    graph = Graph.load(tmp_path / "graph")
    graph.bind(tensors)
    graph.launch()
    assert tensors["y"].tolist() == [1, 3, 5, 7] and graph.bindings["y"].role == "state"


def test_mistakes_in_a_capture_are_named():
    x, y, kept = torch.ones(8), torch.zeros(8), []
    with pytest.raises(ValueError, match="binding"):
        Graph.capture(lambda ops: ops.copy(y, x), {"y": y})
    with pytest.raises(ValueError, match="'z' has a role"):
        Graph.capture(print, {"y": y}, roles={"z": "state"})
    with pytest.raises(TypeError, match="'x' is list"):
        Graph.capture(print, {"x": [1]})
    with pytest.raises(ZeroDivisionError):
        Graph.capture(lambda ops: (kept.append(ops), 1 / 0), {"y": y})
    with pytest.raises(ValueError, match="the capture has ended"):
        kept[0].fill(y, 1)


def test_a_free_on_another_thread_gives_the_old_result_or_the_report():
    y = torch.zeros(N)
    for _ in range(50):
        holder = [torch.ones(N)]
        graph = rounding(holder[0], y)
        freer = threading.Thread(target=lambda h=holder: (h.clear(), torch.zeros(N)))
        graph.launch()
        freer.start()
        with pytest.raises(StaleError):
            while True:
                graph.launch()
        freer.join()
        assert y.all()


@pytest.mark.cuda
def test_a_launch_is_ordered_with_the_current_stream():
    x, y = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda")
    graph, stream = rounding(x, y), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.add_(1)
        graph.launch()
        assert y.min() == 1


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [pin, torch.Tensor.pin_memory], ids=["gmm's", "PyTorch's"])
def test_a_gpu_graph_takes_host_memory_only_if_it_is_pinned(pinned):
    x, y = pinned(torch.ones(N)), torch.zeros(N, device="cuda")
    graph = Graph.capture(lambda ops: ops.copy(y, x), {"x": x, "y": y})
    graph.launch()
    assert y.all()
    with pytest.raises(ValueError, match="pageable"):
        graph.bind({"x": torch.ones(N)})
