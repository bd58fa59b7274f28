# SPDX-License-Identifier: MIT
"""Other people's loaders and savers, each through its documented calls.

A peer is imported before its clock starts. One that is missing or broken fails its own turn, and
so is listed with the reason. The forking process must run nothing on PyTorch's threads or on the
GPU, since neither survives a fork.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from io_race import Model, Turn, Work, program, sync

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


class Loader(NamedTuple):
    name: str
    work: Work
    format: str = "safetensors"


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


def loader(peer: str, read: Reader, gpu: bool = False) -> Work:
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
            if not (gpu or turn.model.rehearsal) and owned_bytes() - owned < 0.9 * turn.model.bytes:
                raise ValueError("the process does not own the bytes")
            check(turn.model, tensors)
        return seconds

    return work


def buffered(peer: Loader, **settings: str) -> Loader:
    def work(turn: Turn) -> float:
        os.environ.update(settings)
        return peer.work(turn)

    return Loader(f"{peer.name}, buffered", work)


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


def safetensors_load(library: Any, path: str, **options: str) -> Tensors:
    return dict(library.load_file(path, **options))


def package(build: Path) -> Work:
    """gmm's own Python package, from this tree. Importing it opens no context."""
    os.environ["GMM_LIBRARY"] = str(build.absolute() / "lib/libgmm.so")
    sys.path.insert(0, str(Path(__file__).parents[2] / "libgmm/python"))
    preload("libgmm.torch")

    def work(turn: Turn) -> float:
        module("libgmm").default_context()  # before the clock starts, as in io.c
        return loader("libgmm.torch", safetensors_load)(turn)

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

# PyTorch reads this setting once, so it needs an interpreter of its own.
HUGE_PAGES = program(["env", "THP_MEM_ALLOC_ENABLE=1", sys.executable, "-B", __file__])

SAFETENSORS = Loader("safetensors, load_file + clone", loader("safetensors", safetensors_clone))
FAST = Loader("fastsafetensors", loader("fastsafetensors", fastsafetensors_load))
RUNAI = Loader("runai-model-streamer", loader("runai-model-streamer", runai_load))

# By default these two read directly, past the page cache, which suits only a cold file.
COLD = [SAFETENSORS, FAST, RUNAI]
WARM = [
    SAFETENSORS,
    Loader("safetensors, THP_MEM_ALLOC_ENABLE=1", HUGE_PAGES),
    Loader(
        "safetensors, backend=pread",
        loader("safetensors", partial(safetensors_load, backend="pread")),
    ),
    Loader("torch.load", loader("torch", torch_load), "torch"),
    buffered(FAST, FASTSAFETENSORS_ODIRECT="0"),
    buffered(RUNAI, RUNAI_STREAMER_FS_STRATEGY="sync_buffered"),
    Loader("tensorizer", loader("tensorizer", tensorizer_load), "tensorizer"),
]


def handshake() -> None:
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    path, tensors, words, *options = sys.argv[1:]
    turn = Turn(Model(int(tensors), int(words)), Path(path), "check" in options, handshake)
    print(SAFETENSORS.work(turn))
