# SPDX-License-Identifier: MIT
"""--sleep-mode-backend gmm. The weights are in an arena, and the rest in vLLM's own allocator.

The KV cache and the workspace have no contents to keep, and connectors know that allocator.
"""

import errno
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from vllm.device_allocator.sleep_mode_backend import CuMemBackend

from .._errors import StaleError, error
from ..torch._arena import Arena

WEIGHTS = "weights"
Parameters = Callable[[], Iterable[tuple[str, torch.Tensor]]]


class SleepBackend(CuMemBackend):  # type: ignore[misc]
    """vLLM creates a backend at the first sleep, unless a worker asks for it before the load."""

    def __init__(self) -> None:
        super().__init__()
        self.arena: Arena | None = None
        self._parameters: Parameters = list
        self._must_check = False

    @contextmanager
    def allocate_weights(self, device: torch.device, parameters: Parameters) -> Iterator[None]:
        """Allocates from the arena. `parameters` will later list what a sleep may discard."""
        self.arena = self.arena or Arena(device)
        self._parameters = parameters
        with torch.cuda.use_mem_pool(self.arena.static, device):
            yield

    def _sleep(self, arena: Arena, discards: Callable[[int], bool]) -> None:
        """Discards only a parameter that fills its storage, since a reload may write no more."""
        if arena.info.asleep:
            return
        segments = torch.cuda.memory_snapshot(arena.static.id, include_traces=False)
        blocks = {block["address"] for each in segments for block in each["blocks"]}
        discarded: dict[int, tuple[str, torch.Tensor]] = {}
        for name, parameter in self._parameters():
            storage = parameter.untyped_storage()
            address, whole = storage.data_ptr(), parameter.nbytes == storage.nbytes()
            if whole and address in blocks and discards(address):
                discarded.setdefault(address, (name, parameter))
        arena.sleep(dict(discarded.values()))
        self._must_check = True

    def suspend(self, discardable: Collection[int] = ()) -> None:
        if self.arena:
            self._sleep(self.arena, set(discardable).__contains__)
        else:
            # Not an error: the worker has released its KV cache by now, and could not serve.
            logging.getLogger("vllm.gmm").warning(
                "--sleep-mode-backend gmm needs --worker-cls libgmm.vllm.Worker. The weights are "
                "not in an arena, so this sleep is vLLM's own, without gmm's checks"
            )
        super().suspend(discardable)

    def discard(self, tags: tuple[str, ...]) -> None:
        if self.arena and WEIGHTS in tags:
            self._sleep(self.arena, lambda address: True)
        super().discard(tags)

    def resume(self, tags: list[str] | None = None) -> None:
        if self.arena and self.arena.info.asleep and (tags is None or WEIGHTS in tags):
            torch.cuda.empty_cache()
            self.arena.wake()
        super().resume(tags)

    def check_awake(self) -> None:
        if self.arena and self.arena.info.asleep:
            raise error(errno.ENXIO, 'the weights are asleep; call wake_up(["weights"]) first')

    def check(self) -> None:
        """Raises StaleError if the weights are asleep, or naming those that await a reload."""
        if self.arena and self._must_check:
            self.check_awake()
            try:
                self.arena.check()
            except StaleError as failure:
                raise error(
                    errno.ENODATA,
                    f"{str(failure).partition('; ')[0]}; reload the weights after a sleep of level "
                    "2, and list any that no reload writes in --sleep-preserve-parameter-names",
                ) from None
            self._must_check = False
