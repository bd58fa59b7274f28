# SPDX-License-Identifier: MIT
"""Other people's loaders and savers, each through its documented calls.

A peer is imported before its clock starts. One that is missing or broken fails its own turn, and
so is listed with the reason. The forking process must run nothing on PyTorch's threads or on the
GPU, since neither survives a fork.

fastsafetensors and runai-model-streamer read a cold file directly, which is their default, and are
told to read a warm one through the page cache.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import re
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from io_race import Model, Turn, Work, sync

Tensors = dict[str, Any]
Reader = Callable[[Any, str], Tensors]
Writer = Callable[[Any, Tensors, str], object]

MODULES = {
    "torch": "torch",
    "safetensors": "safetensors.torch",
    "fastsafetensors": "fastsafetensors",
    "runai-model-streamer": "runai_model_streamer",
    "tensorizer": "tensorizer",
}


def module(peer: str) -> Any:
    return importlib.import_module(MODULES.get(peer, peer))


def preload(*peers: str) -> str:
    """Imports peers once for all turns, and gives the versions of those that it could."""
    versions = []
    for peer in peers:
        with contextlib.suppress(Exception):
            module(peer)
            versions.append(f"{peer} {importlib.metadata.version(peer)}")
    return ", ".join(versions)


def words_of(model: Model, index: int) -> Any:
    """As word_at() in io.c. NumPy puts a large array in huge pages, as gmm does."""
    numpy = importlib.import_module("numpy")
    words = numpy.arange(index * model.words, (index + 1) * model.words, dtype="uint32")
    words *= numpy.uint32(2654435761)
    return words


@cache
def source(tensors: int, words: int) -> Tensors:
    model, torch = Model(tensors, words), module("torch")
    return {
        f"layer.{i:05}": torch.from_numpy(words_of(model, i).view("float32"))
        for i in range(tensors)
    }


def check(model: Model, tensors: Tensors) -> None:
    if len(tensors) != model.tensors:
        raise ValueError("tensors are missing")
    for i in range(model.tensors):
        words = tensors[f"layer.{i:05}"].detach().cpu().numpy().view("uint32")
        if words.shape != (model.words,) or (words != words_of(model, i)).any():
            raise ValueError("the bytes are wrong")


def owned_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def open_gpu() -> Callable[[], object]:
    """Gives the call that waits for it."""
    torch = module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} has no CUDA device")
    torch.zeros(1).cuda().cpu()
    wait: Callable[[], object] = torch.cuda.synchronize
    return wait


def loader(peer: str, read: Reader, gpu: bool = False, copies: bool = True) -> Work:
    """A loader that `copies` must leave the bytes in the process's own memory."""

    def work(turn: Turn) -> float:
        library = module(peer)
        wait = open_gpu() if gpu else lambda: None
        owned = owned_bytes()
        turn.ready()
        start = time.perf_counter()
        tensors = read(library, str(turn.path))
        wait()
        seconds = time.perf_counter() - start
        if turn.check:
            must_own = copies and not (gpu or turn.model.rehearsal)
            if must_own and owned_bytes() - owned < 0.9 * turn.model.bytes:
                raise ValueError("the process does not own the bytes")
            check(turn.model, tensors)
        return seconds

    return work


def buffered(work: Work) -> Work:
    """By default three of the peers read past the page cache, which suits only a cold file."""

    def configured(turn: Turn) -> float:
        os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
        os.environ["RUNAI_STREAMER_FS_STRATEGY"] = "sync_buffered"
        os.environ["INSTANTTENSOR_BACKEND"] = "BUFFERED"
        return work(turn)

    return configured


def saver(peer: str, durable: bool, gpu: bool = False) -> Work:
    def work(turn: Turn) -> float:
        library, (write, read) = module(peer), FORMATS[peer]
        wait = open_gpu() if gpu else lambda: None
        tensors = source(turn.model.tensors, turn.model.words)
        if gpu:
            tensors = {name: tensor.cuda() for name, tensor in tensors.items()}
        wait()
        turn.ready()
        start = time.perf_counter()
        write(library, tensors, str(turn.path))
        if durable:
            sync(turn.path)
        seconds = time.perf_counter() - start
        if turn.check:
            check(turn.model, read(library, str(turn.path)))
        return seconds

    return work


def read_by_reference(turn: Turn) -> float:
    check(turn.model, safetensors_load(module("safetensors"), str(turn.path)))
    return 0


def safetensors_load(library: Any, path: str, **options: object) -> Tensors:
    return dict(library.load_file(path, **options))


def package(device: str = "cpu", backend: str = "pread", direct: bool = False) -> Work:
    """gmm's own load_file. Importing it opens no context."""
    read = partial(safetensors_load, device=device, backend=backend, direct=direct)

    def work(turn: Turn) -> float:
        module("libgmm").default_context(device)  # before the clock starts, as in io.c
        return loader("libgmm.torch", read, device != "cpu", backend != "mmap")(turn)

    return work


def safetensors_clone(library: Any, path: str) -> Tensors:
    """load_file() only maps the file; the clone is what brings the bytes in."""
    return {name: tensor.clone() for name, tensor in library.load_file(path).items()}


def torch_load(library: Any, path: str) -> Tensors:
    return dict(library.load(path, weights_only=True))


def fastsafetensors_load(library: Any, path: str) -> Tensors:
    with library.fastsafe_open([path], device="cpu", nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def runai_load(library: Any, path: str) -> Tensors:
    with library.SafetensorsStreamer() as streamer:
        streamer.stream_file(path, owned=True)
        return dict(streamer.get_tensors())


def instanttensor_load(library: Any, path: str) -> Tensors:
    with library.safe_open(path, framework="pt", device="cuda:0") as file:
        return dict(file.tensors())


def tensorizer_load(library: Any, path: str) -> Tensors:
    with library.TensorDeserializer(path, device="cpu") as file:
        return dict(file.items())


def tensorizer_save(library: Any, tensors: Tensors, path: str) -> None:
    serializer = library.TensorSerializer(path)
    serializer.write_state_dict(tensors)
    serializer.close()


FORMATS: dict[str, tuple[Writer, Reader]] = {
    "safetensors": (lambda library, *args: library.save_file(*args), safetensors_load),
    "torch": (lambda library, *args: library.save(*args), torch_load),
    "tensorizer": (tensorizer_save, tensorizer_load),
}

SAFETENSORS = loader("safetensors", safetensors_clone)
FAST = loader("fastsafetensors", fastsafetensors_load)
RUNAI = loader("runai-model-streamer", runai_load)
