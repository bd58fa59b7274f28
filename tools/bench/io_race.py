# SPDX-License-Identifier: MIT
"""What the benchmarks of loading and saving share. It needs only Python's own library.

Contenders take turns. Each turn is a new process, forked from this one, that times its own work
and so leaves out its start-up. In its first turn it then checks its bytes.

A virtual machine may give free memory back to its host within seconds. The first touch of such
memory then costs more than the whole load, whoever loads. So just before the clock starts, as
much memory is touched and freed, for every contender alike. The file is warmed or evicted then
too, and no earlier, since such a machine may also trim its page cache.
"""

from __future__ import annotations

import contextlib
import gc
import json
import math
import mmap
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
TURN_LIMIT = 180  # seconds
PAUSE = 2.5  # seconds, for the host to take free memory back

# Everybody has the least number of rounds, and more while the seconds last.
LEAST_ROUNDS, MOST_ROUNDS, SECONDS_EACH = 3, 7, 6


@dataclass
class Model:
    tensors: int
    words: int  # of F32, in each tensor

    @classmethod
    def of(cls, mib: int, tensors: int) -> Model:
        mib = int(os.environ.get("GMM_BENCH_MIB", mib))
        return cls(tensors, -(-mib * MIB // (4 * tensors)))

    @property
    def bytes(self) -> int:
        return 4 * self.words * self.tensors

    @property
    def rehearsal(self) -> bool:
        return self.bytes < 512 * MIB

    def __str__(self) -> str:
        return f"{self.bytes // MIB} MiB in {self.tensors:,} tensors"


@dataclass
class Turn:
    model: Model
    path: Path
    check: bool = False
    ready: Callable[[], object] = lambda: None  # to be called just before the clock starts


Work = Callable[[Turn], float]  # gives seconds


def just_freed(model: Model) -> None:
    with mmap.mmap(-1, model.bytes * 5 // 4, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(-(-len(memory) // mmap.PAGESIZE))


def as_it_comes(model: Model) -> None:
    time.sleep(0 if model.rehearsal else PAUSE)


@dataclass
class Contender:
    name: str
    work: Work
    path: Path
    before: Callable[[Path], object] = lambda path: None  # prepares the file
    memory: Callable[[Model], object] = just_freed
    required: bool = False
    seconds: list[float] = field(default_factory=list)
    spent: float = 0
    from_disk: float = 0  # bytes, in the last turn
    failure: str = ""

    @property
    def median(self) -> float:
        return math.nan if self.failure else statistics.median(self.seconds)


def fastest(contenders: Iterable[Contender]) -> float:
    return min((each.median for each in contenders if not each.failure), default=math.nan)


def sync(path: Path) -> None:
    for each in (path, path.parent):
        fd = os.open(each, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def warm(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def cold(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def absent(path: Path) -> None:
    path.unlink(missing_ok=True)
    sync(path.parent)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def program(command: list[str], *options: str) -> Work:
    """A program that takes the arguments of io.c, and talks as that does."""

    def work(turn: Turn) -> float:
        job = [str(turn.path), str(turn.model.tensors), str(turn.model.words)]
        words = [*command, *job, *options, *["check"] * turn.check]
        pipe = subprocess.PIPE
        with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
            assert child.stdout
            if child.stdout.readline():
                turn.ready()
            out, err = child.communicate()
        if child.returncode:
            raise RuntimeError(last_line(err) or f"exit status {child.returncode}")
        return float(out)

    return work


def native(build: Path, *options: str) -> Work:
    return program([str(build / "bench/io")], *options)


def then(first: Work, check: Work) -> Work:
    """Has another program read back what the first one wrote."""

    def work(turn: Turn) -> float:
        seconds = first(turn)
        if turn.check:
            check(Turn(turn.model, turn.path, True))
        return seconds

    return work


def fio(direction: str, *options: str, jobs: int = 1) -> Work:
    """fio's own rate over the model's length, with a part of the file for each job."""

    def work(turn: Turn) -> float:
        part = max(turn.model.bytes // jobs // MIB, 1)
        settings = [f"rw={direction}", f"size={part}M", f"offset_increment={part}M", *options]
        settings += [f"numjobs={jobs}", f"filename={turn.path.name}", "group_reporting", "thread"]
        command = ["fio", "--output-format=json", "--name=bench", *(f"--{s}" for s in settings)]
        # Huge pages for its buffers. A disk that takes few segments at once is far slower without.
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        turn.ready()
        done = subprocess.run(command, cwd=turn.path.parent, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(last_line(done.stderr or done.stdout))
        report = json.loads(done.stdout[done.stdout.index("{") :])
        return float(turn.model.bytes / report["jobs"][0][direction]["bw_bytes"])

    return work


def bytes_from_disk() -> int:
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return 512 * sum(resource.getrusage(who).ru_inblock for who in whose)


def play(contender: Contender, model: Model) -> tuple[float, int]:
    """Gives the seconds, and the bytes that were read from the disk."""
    read_before = 0

    def ready() -> None:
        nonlocal read_before
        contender.before(contender.path)
        contender.memory(model)
        read_before = bytes_from_disk()

    seconds = contender.work(Turn(model, contender.path, not contender.seconds, ready))
    return seconds, bytes_from_disk() - read_before


def take_turn(contender: Contender, model: Model) -> None:
    began = time.monotonic()
    reader, writer = os.pipe()
    sys.stdout.flush()
    gc.freeze()  # or else the child's collector would copy every page of the heap
    pid = os.fork()
    if not pid:
        try:
            signal.alarm(TURN_LIMIT)
            os.write(writer, json.dumps(play(contender, model)).encode())
            os._exit(0)
        except Exception as error:
            os.write(writer, f"{type(error).__name__}: {last_line(str(error))}".encode())
        finally:
            os._exit(1)

    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status:
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        contender.failure = answer or f"its process ended: {ending}"
        if contender.required:
            sys.exit(f"{contender.name}: {contender.failure}")
        return
    seconds, contender.from_disk = json.loads(answer)
    contender.seconds.append(seconds)
    contender.spent += time.monotonic() - began


def row(contender: Contender, model: Model) -> str:
    if contender.failure:
        return f"skipped: {contender.failure}"
    rates = [model.bytes / seconds / 1e9 for seconds in contender.seconds]
    share = contender.from_disk / model.bytes
    before = contender.before
    surprise = (before is cold and share < 0.9) or (before is warm and share > 0.1)
    return (
        f"{1e3 * contender.median:8.1f} ms {model.bytes / contender.median / 1e9:7.2f} GB/s"
        f"  ({min(rates):.2f} to {max(rates):.2f}, {len(rates)} rounds)"
        + (f"  but {share:.0%} came from the disk" if surprise else "")
    )


def race(title: str, model: Model, contenders: list[Contender]) -> None:
    print(f"\n{title}, {model}" + " (a rehearsal: too small to judge by)" * model.rehearsal)
    for number in range(1 if model.rehearsal else MOST_ROUNDS):
        for each in contenders:
            if not each.failure and (number < LEAST_ROUNDS or each.spent < SECONDS_EACH):
                take_turn(each, model)
    for each in contenders:
        print(f"  {each.name:<38} {row(each, model)}", flush=True)
