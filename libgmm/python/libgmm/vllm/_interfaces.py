# SPDX-License-Identifier: MIT
"""What each part calls or overrides in vLLM, and the check of that against the installed one.

An override of a method that vLLM has renamed would never run, and nothing else would tell.
"""

import errno
import importlib
import inspect
import pkgutil
from typing import NamedTuple

from .._errors import error


class Part(NamedTuple):
    """`uses` maps a name under `vllm.` to its parameters, or to None if it only has to exist.

    Parameters that end with "..." may be followed by others that have defaults. Names that are
    separated by "|" are alternatives.
    """

    tried: str
    uses: dict[str, str | None]


_LOADERS = "model_executor.model_loader"
_DEFAULT = f"{_LOADERS}.default_loader:DefaultModelLoader"
_RELOAD = f"{_LOADERS}.reload"
_ENGINE = "distributed.weight_transfer.base:WeightTransferEngine"
_BACKEND = "device_allocator.sleep_mode_backend:CuMemBackend"
_WORKER = "v1.worker.gpu_worker:Worker"

_LOADER_USES: dict[str, str | None] = {
    f"{_DEFAULT}.__init__": "self load_config",
    f"{_DEFAULT}.Source": "model_or_path revision subfolder prefix fall_back_to_pt "
    "allow_patterns_overrides ...",
    f"{_DEFAULT}._prepare_weights": "self model_name_or_path subfolder revision fall_back_to_pt "
    "allow_patterns_overrides ...",
    f"{_DEFAULT}.download_model": "self model_config",
    f"{_DEFAULT}.get_all_weights": "self model_config model",
    f"{_DEFAULT}.load_model": "self vllm_config model_config prefix",
    f"{_LOADERS}.ep_weight_filter:should_skip_weight": "weight_name local_expert_ids ...",
}
_SLEEP_USES: dict[str, str | None] = {
    f"{_BACKEND}.suspend": "self discardable",
    f"{_BACKEND}.resume": "self tags",
    f"{_BACKEND}.discard": "self tags",
}
_WORKER_USES = _SLEEP_USES | {
    f"{_WORKER}._maybe_get_memory_pool_context": "self tag",
    f"{_WORKER}.execute_model": "self scheduler_output",
    f"{_WORKER}.get_draft_model": "self",
    f"{_WORKER}.get_model": "self",
    f"{_WORKER}.reload_weights": None,
    f"{_WORKER}.sleep_mode_backend": None,
    f"{_WORKER}.start_weight_update": "self",
}
PARTS = {
    "loader": Part("0.32.0 and 0.36.0", _LOADER_USES),
    "weight-transfer engine": Part(
        "0.32.0 and 0.36.0",
        _LOADER_USES
        | {
            f"{_ENGINE}.__init__": "self config vllm_config device model",
            f"{_ENGINE}.init_transfer_engine": "self init_info",
            f"{_ENGINE}.start_weight_update": "self",
            f"{_ENGINE}.parse_update_info": "self update_dict",
            f"{_ENGINE}.receive_weights": "self update_info",
            f"{_ENGINE}.finish_weight_update": "self",
            f"{_ENGINE}.shutdown": "self",
            f"{_RELOAD}:start_reload|{_RELOAD}:initialize_layerwise_reload": "model ...",
            f"{_RELOAD}:finish_reload|{_RELOAD}:finalize_layerwise_reload": None,
            "distributed:get_pcp_group": "",
            "transformers_utils.config:get_safetensors_params_metadata": "model revision ...",
        },
    ),
    "sleep-mode backend": Part("0.36.0", _SLEEP_USES),
    "worker": Part("0.36.0", _WORKER_USES),
    "checked graphs": Part(
        "0.36.0", _WORKER_USES | {f"{_WORKER}._get_cudagraph_capture_context": "self"}
    ),
}


def _difference(name: str, expected: str | None) -> str | None:
    shown = "vllm." + name.replace(":", ".")
    try:
        found = pkgutil.resolve_name(f"vllm.{name}")
    except (AttributeError, ImportError) as failure:
        return f"{shown} is missing ({failure})"
    if expected is None:
        return None
    wanted = expected.removesuffix("...").split()
    parameters = list(inspect.signature(found).parameters.values())
    names, more = [each.name for each in parameters], parameters[len(wanted) :]
    optional = expected.endswith("...") and all(each.default is not each.empty for each in more)
    if names[: len(wanted)] == wanted and (optional or not more):
        return None
    return f"{shown} takes ({', '.join(names)}), not ({', '.join(wanted)})"


def require(part: str) -> None:
    """Raises, naming each difference, unless the installed vLLM has what that part uses."""
    version = importlib.import_module("vllm").__version__
    tried, uses = PARTS[part]
    differences = []
    for names, expected in uses.items():
        found = [_difference(name, expected) for name in names.split("|")]
        if all(found):
            differences.append(str(found[0]))
    if differences:
        raise error(
            errno.EOPNOTSUPP,
            f"gmm's {part} cannot be used with vLLM {version}: {'; '.join(differences)}. "
            f"Drop that option, or install a vLLM that was tried: {tried}",
        )
