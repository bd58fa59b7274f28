# SPDX-License-Identifier: MIT
"""--load-format gmm. vLLM chooses and downloads the files as usual, and gmm reads them."""

import copy
import errno
import os
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import torch
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .._checkpoint import Checkpoint
from .._errors import error
from ._reading import stream_by_name
from ._ties import dropped_embeddings, tie_as_in

Weights = Generator[tuple[str, torch.Tensor], None, None]

# The keys of --model-loader-extra-config: for stream_by_name(), for vLLM's loader, and all.
_STREAM_OPTIONS = {"backend": str, "budget": (int, str), "direct": bool, "verify": bool}
_VLLM_OPTIONS = {"enable_weights_track": bool}
_OPTIONS = {"weights": str, "model": str} | _STREAM_OPTIONS | _VLLM_OPTIONS


def _check_options(options: object) -> None:
    where = "--model-loader-extra-config"
    if not isinstance(options, dict):
        raise error(errno.EINVAL, f"{where} must be a JSON object for --load-format gmm")
    for key, value in options.items():
        if key not in _OPTIONS:
            raise error(errno.EINVAL, f"{where}: gmm has no {key!r}; it has {', '.join(_OPTIONS)}")
        if not isinstance(value, _OPTIONS[key]) or value == "":  # type: ignore[arg-type]
            raise error(errno.EINVAL, f"{where}: {key!r} cannot be {value!r}")


class Loader(DefaultModelLoader):  # type: ignore[misc]
    """Inherits what surrounds the reading: the filter of experts and the check for absent names."""

    def __init__(self, load_config: Any) -> None:
        self._options = options = load_config.model_loader_extra_config
        _check_options(options)
        stock = copy.copy(load_config)
        stock.load_format = "auto"
        stock.model_loader_extra_config = {k: options[k] for k in _VLLM_OPTIONS if k in options}
        super().__init__(stock)

    def _files_of(self, source: Any) -> list[str]:
        if "://" in source.model_or_path:
            return [source.model_or_path]
        folder, files, are_safetensors, index_name = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        if getattr(self.load_config, "release_weight_page_cache", False):
            weight_utils.record_checkpoint_files(files)
        # Through their index, gmm also refuses the shards of different saves.
        index = os.path.join(folder, index_name)
        if are_safetensors and source.allow_patterns_overrides is None and os.path.isfile(index):
            return [index]
        return sorted(files)

    def _weights_of(self, model_config: Any) -> str | None:
        # vLLM gives these options to a draft model too, and to a reload from another path. It
        # loads the target first, and makes a loader each time, so the name is kept in the options.
        name = model_config.model
        if "weights" in self._options and self._options.setdefault("model", name) == name:
            return str(self._options["weights"])
        return None

    def files(self, model_config: Any, model: torch.nn.Module | None = None) -> list[str]:
        """Returns the paths or URLs of the model's own weights, after any download."""
        if weights := self._weights_of(model_config):
            return [weights]
        source = self.Source(
            model_config.model_weights or model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
        )
        return self._files_of(source)

    def download_model(self, model_config: Any) -> None:
        self.files(model_config)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        # vLLM has looked for a head beside the configuration, and not in `weights`.
        if model_config is vllm_config.model_config and (weights := self._weights_of(model_config)):
            with Checkpoint(weights) as file:
                tie_as_in(file, model_config)
        return super().load_model(vllm_config, model_config, prefix)

    def _stream(self, file: Checkpoint, model_config: Any, prefix: str = "") -> Weights:
        # Each rank copies only its part of a tensor, so a mapping spares it the rest.
        options: dict[str, Any] = {"backend": "pread" if self._options.get("direct") else "mmap"}
        options |= {key: self._options[key] for key in _STREAM_OPTIONS if key in self._options}
        file.check_complete()
        dropped = dropped_embeddings(file, model_config)
        names = [n for n in file.names if not should_skip_weight(n, self.local_expert_ids)]
        with closing(stream_by_name(file, names, **options)) as tensors:
            for name, tensor in tensors:
                if name in dropped:
                    yield prefix + dropped[name], tensor.detach()
                yield prefix + name, tensor

    def weights_from(
        self, files: Iterable[Checkpoint], model_config: Any, model: torch.nn.Module
    ) -> Weights:
        """Yields the tensors of these files, and then those that the model takes from elsewhere."""
        for file in files:
            yield from self._stream(file, model_config)
        for source in getattr(model, "secondary_weights", ()):
            for path in self._files_of(source):
                yield from self._stream(Checkpoint(path), model_config, source.prefix)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        if self.load_config.safetensors_load_strategy == "torchao":
            reason = "--load-format gmm cannot rebuild torchao's tensors; use --load-format auto"
            raise error(errno.EOPNOTSUPP, reason)
        files = self.files(model_config, model)
        self.counter_before_loading_weights = time.perf_counter()
        yield from self.weights_from(map(Checkpoint, files), model_config, model)
