# SPDX-License-Identifier: GPL-2.0
"""The ids of PyTorch's own storages."""

import gc
import threading

import pytest
import torch
from libgmm._abi import gmm_check, gmm_storage_info, gmm_storage_query
from libgmm._storage import Storage
from libgmm.torch import ids
from libgmm.torch._convert import bytes_of, context_for

from libgmm import StaleError, default_context


def lives(id, device="cpu"):
    """Checks with the library directly, so only a finalizer can have freed the id."""
    try:
        gmm_check(context_for(device).handle, id)
    except StaleError:
        return False
    return True


def version(tensor):
    info = gmm_storage_info()
    gmm_storage_query(context_for(tensor.device).handle, ids.id_of(tensor), info)
    return info.version


def test_views_share_an_id_that_dies_with_the_last_of_them(device):
    tensor = torch.zeros(8, 8, device=device)
    view, id = tensor[2:, 1].view(torch.int32), ids.id_of(tensor)
    assert ids.id_of(view) == ids.id_of(tensor.data) == id
    del tensor
    gc.collect()
    assert lives(id, device) and ids.alive(id)
    del view
    assert not lives(id, device) and not ids.alive(id)


def test_a_storage_that_only_autograd_holds_keeps_its_id():
    saved = torch.ones(8)
    id, loss = ids.id_of(saved), (torch.ones(8, requires_grad=True) * saved).sum()
    del saved
    gc.collect()
    assert lives(id)
    loss.backward()
    assert not lives(id)


def test_a_reused_address_gets_a_new_id(device):
    seen = []
    for _ in range(100):
        tensor = torch.empty(1 << 16, device=device)
        seen.append((tensor.data_ptr(), ids.id_of(tensor)))
        del tensor
    assert len({address for address, _ in seen}) < 100
    assert len({id for _, id in seen}) == 100


MOVES = {
    "resize_": lambda t: t.resize_(1 << 20),
    "storage.resize_": lambda t: t.untyped_storage().resize_(0),
    "share_memory_": lambda t: t.share_memory_(),
    "set_": lambda t: t.set_(torch.ones(16)),
    "data": lambda t: setattr(t, "data", torch.ones(16)),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_move_invalidates_the_id(move):
    tensor = torch.zeros(16)
    old = ids.id_of(tensor)
    move(tensor)
    assert ids.id_of(tensor) != old
    assert not lives(old) and ids.alive(ids.id_of(tensor))


def test_alive_looks_at_the_storage_again(device):
    tensor = torch.zeros(16, device=device)
    id = ids.id_of(tensor)
    tensor.resize_(4)
    assert ids.alive(id)
    tensor.resize_(1 << 20)
    assert not ids.alive(id)


def test_only_writes_increment_the_version():
    tensor = torch.zeros(16)
    before = version(tensor)
    assert version(tensor) == version(tensor[3:]) == before
    tensor[3:].add_(1)
    assert version(tensor) > before


def test_two_counters_with_one_value_are_told_apart():
    tensor = torch.zeros(16).add_(1)
    before, alias = version(tensor), tensor.data.add_(1)
    assert alias._version == tensor._version
    assert version(alias) > before


def test_each_use_of_an_inference_tensor_counts_as_a_write():
    with torch.inference_mode():
        tensor = torch.zeros(16)
    assert ids.id_of(tensor) == ids.id_of(tensor)
    assert version(tensor) < version(tensor)


def test_gmms_own_memory_shares_its_version_and_outlives_the_tensor():
    storage, info = Storage.alloc(default_context(), 64), gmm_storage_info()
    tensor = bytes_of(storage)
    id = ids.id_of(tensor)
    gmm_storage_query(storage.handle, storage.id, info)
    before = info.version
    ids.touch(tensor)
    del tensor
    gmm_storage_query(storage.handle, storage.id, info)
    assert info.version > before and not lives(id)


def test_what_is_not_plain_memory_is_refused():
    conjugate = torch.ones(2, dtype=torch.complex64).conj()
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta"), conjugate):
        with pytest.raises(ValueError, match="not plain memory"):
            ids.id_of(tensor)


@pytest.mark.filterwarnings("error")
def test_finalizers_run_on_any_thread_and_in_the_middle_of_other_uses():
    shared, found, dead = torch.zeros(4), set(), []

    def work():
        for _ in range(100):
            cycle = [torch.zeros(4)]
            cycle.append(cycle)
            dead.append(ids.id_of(cycle[0]))
            found.add(ids.id_of(shared))

    threshold = gc.get_threshold()
    gc.set_threshold(7)
    try:
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        gc.set_threshold(*threshold)
    gc.collect()
    assert len(found) == 1 and len(set(dead)) == 400
    assert not any(map(lives, dead))


def test_a_forked_child_starts_afresh_and_both_exit_quietly(python):
    done = python("""
        import errno, os, sys, torch, libgmm
        from libgmm.torch import ids
        from libgmm.torch.casts import cached_cast, frozen
        from libgmm.torch.graphs import Graph

        x, y, dropped = torch.ones(8), torch.zeros(8), torch.ones(8)
        with frozen(dropped):
            id, half = ids.id_of(x), cached_cast(dropped, torch.half)
        graph = Graph.capture(lambda ops: ops.copy(y, x), {"x": x, "y": y})
        if not os.fork():
            assert half.sum() == 8
            del dropped, half
            assert ids.alive(ids.id_of(x)) and not ids.alive(id)
            with frozen(x.add_(1)):
                assert cached_cast(x, torch.half).sum() == 16
            try:
                graph.launch()
            except libgmm.Error as error:
                sys.exit(error.errno != errno.ECHILD)
            sys.exit("it was launched")
        assert os.wait()[1] == 0
        graph.launch()
        assert ids.id_of(x) == id and y.sum() == 8
    """)
    assert "Exception" not in done.stderr
