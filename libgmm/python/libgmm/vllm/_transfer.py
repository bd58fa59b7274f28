# SPDX-License-Identifier: MIT
"""A weight-transfer engine whose update is a checkpoint, which it verifies before it writes.

The whole reload is inside receive_weights(), so no step runs on a model that is between
vLLM's start and finish of a reload, and a refused update leaves nothing to undo. The checkpoint
is opened once, so what is written is what was verified, even if a trainer replaces or deletes it.
"""

import errno
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from vllm import distributed
from vllm.config.load import LoadConfig
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload
from vllm.transformers_utils.config import get_safetensors_params_metadata

from .._checkpoint import Checkpoint
from .._errors import Error, error
from .._fingerprint import fingerprint
from .._loading import Options
from .._verify import has_checksums, verify_parts
from ._layout import Layout, Spec, differences, layout_of
from ._loader import Loader
from ._ties import HEAD, check_head, has_own_head

_MIXED = "the model has a mix of old and new weights; pause it, and send a complete update"
_DIFFERENT = "the ranks opened different checkpoints; send an update after its save has finished"


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """There is no connection to set up."""


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    path: str
    require_checksums: bool = True
    check_layout: bool = True

    def __post_init__(self) -> None:
        self.path = os.fsdecode(self.path)
        if not (isinstance(self.require_checksums, bool) and isinstance(self.check_layout, bool)):
            raise TypeError("require_checksums and check_layout must be true or false")


def _loader(**options: object) -> Loader:
    return Loader(LoadConfig(load_format="gmm", model_loader_extra_config=options))


def _any_ranks(refusal: str | None, save: bytes = b"") -> str | None:
    """Returns a refusal if any rank that has a part of this model has one, or has another save."""
    for group in (
        distributed.get_tp_group(),
        distributed.get_pcp_group(),
        distributed.get_pp_group(),
    ):
        if group.world_size > 1:
            every = [(refusal, save)] * group.world_size
            torch.distributed.all_gather_object(every, (refusal, save), group.cpu_group)
            refusals, saves = zip(*every, strict=True)
            refusal = next(filter(None, refusals), _DIFFERENT if len(set(saves)) > 1 else None)
    return refusal


class TransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: torch.nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        self._mixed = False
        # Read now, since a trainer may later overwrite or delete that checkpoint.
        self._layout: Layout = {}
        self._why_no_layout = "it has no safetensors"
        try:
            self._layout = self._initial_layout()
        except (OSError, RuntimeError) as failure:  # as with dummy weights and only a config.json
            self._why_no_layout = str(failure)

    def _initial_layout(self) -> Layout:
        load_config, config = self.vllm_config.load_config, self.model_config
        if load_config.load_format == "gmm":
            return layout_of(map(Checkpoint, Loader(load_config).files(config, self.model)), config)
        if os.path.isdir(config.model):
            return layout_of(map(Checkpoint, _loader().files(config, self.model)), config)
        headers = get_safetensors_params_metadata(config.model, revision=config.revision)
        return {name: Spec(each["dtype"], tuple(each["shape"])) for name, each in headers.items()}

    def _check_layout(self, file: Checkpoint) -> None:
        old, new = self._layout, layout_of([file], self.model_config)
        if not has_own_head(self.model):
            old, new = ({n: each[n] for n in each if not n.endswith(HEAD)} for each in (old, new))
        if not old:
            problem = f"cannot be compared with the engine's checkpoint ({self._why_no_layout})"
        elif found := differences(old, new):
            problem = f"differs from the checkpoint that the engine started from: {found}"
        else:
            return
        advice = 'If it does fit the model, pass "check_layout": false'
        raise error(errno.EINVAL, f"{file.path} {problem}. {advice}")

    def _verify(self, file: Checkpoint, update: UpdateInfo) -> None:
        for module in self.model.modules():
            if validate := getattr(type(module), "validate_weight_reload", None):
                validate(module)
        file.check_complete()
        if update.check_layout:
            self._check_layout(file)
        verify_parts(file, None, Options())
        if update.require_checksums and not has_checksums(file):
            raise error(
                errno.EINVAL,
                f"{file.path} lacks checksums, so damage would go unnoticed. "
                'Save it with gmm, or pass "require_checksums": false',
            )
        check_head(file, self.model, self.model_config)

    def _write(self, file: Checkpoint) -> None:
        # A file that is truncated under a mapping would kill the worker.
        weights = _loader(backend="pread").weights_from([file], self.model_config, self.model)
        with closing(weights), torch.no_grad():
            if hasattr(reload, "start_reload"):
                reload.start_reload(self.model)
                self.model.load_weights(weights)  # type: ignore[operator, unused-ignore]
                reload.finish_reload(self.model, self.model_config, self.device)
            else:
                reload.initialize_layerwise_reload(self.model)
                self.model.load_weights(weights)  # type: ignore[operator, unused-ignore]
                reload.finalize_layerwise_reload(self.model, self.model_config)

    def parse_update_info(self, update_dict: dict[str, Any]) -> Any:
        try:
            return super().parse_update_info(update_dict)
        except Exception as failure:  # the other ranks may have been sent a valid one
            _any_ranks(str(failure) or repr(failure))
            raise

    def receive_weights(self, update_info: UpdateInfo) -> None:
        with ExitStack() as stack:
            refusal, save, code = None, b"", errno.ECANCELED
            try:
                file = stack.enter_context(Checkpoint(update_info.path))
                self._verify(file, update_info)
                save = fingerprint(file)
            except Exception as failure:  # whatever it is, the other ranks are waiting
                refusal = str(failure) or repr(failure)
                code = failure.errno or code if isinstance(failure, Error) else errno.EIO
            if refusal := _any_ranks(refusal, save):
                raise error(code, f"the update was refused, and no weight was written: {refusal}")
            self._mixed = True
            try:
                self._write(file)
            except Exception as failure:
                raise error(errno.EIO, f"the update failed ({failure}), and {_MIXED}") from failure
            self._mixed = False

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        if self._mixed:
            raise error(errno.EIO, f"an earlier update failed, and {_MIXED}")

    def shutdown(self) -> None:
        pass
