# SPDX-License-Identifier: MIT
"""--worker-cls libgmm.vllm.Worker. vLLM's workers allocate without asking the sleep backend."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from vllm.v1.worker import gpu_worker

from ._sleep import WEIGHTS, SleepBackend


class Worker(gpu_worker.Worker):  # type: ignore[misc]
    """With --sleep-mode-backend gmm, it loads into an arena and runs only on valid weights."""

    _backend: SleepBackend | None = None

    def _parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Under the names that --sleep-preserve-parameter-names takes."""
        yield from self.get_model().named_parameters()
        if (draft := self.get_draft_model()) is not None:
            yield from draft.named_parameters("draft")

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        stock: AbstractContextManager[Any] = super()._maybe_get_memory_pool_context(tag)
        may_sleep = tag == WEIGHTS and self.model_config.enable_sleep_mode
        if may_sleep and isinstance(backend := self.sleep_mode_backend, SleepBackend):
            self._backend = backend
            return self._in_arena(stock, backend)
        return stock

    @contextmanager
    def _in_arena(
        self, stock: AbstractContextManager[Any], backend: SleepBackend
    ) -> Iterator[None]:
        # The inner pool gets the allocations. vLLM's turns expandable segments off meanwhile.
        with stock, backend.allocate_weights(self.device, self._parameters):
            yield

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._backend and scheduler_output.total_num_scheduled_tokens:
            self._backend.check()
        return super().execute_model(scheduler_output)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        if self._backend:
            self._backend.check_awake()
        super().reload_weights(*args, **kwargs)

    def start_weight_update(self) -> None:
        if self._backend:
            self._backend.check_awake()
        super().start_weight_update()
