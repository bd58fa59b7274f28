# SPDX-License-Identifier: MIT
"""enable() and disable(), which put gmm in the place of safetensors' compiled functions.

All of safetensors' Python functions end in four names from its extension module. Replacing those
redirects `load_file` and the others wherever they are bound, and a library that is imported later
finds the replacements by itself. So there is no import hook.
"""

import os
import sys
import threading
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType

from ._lazy import module
from ._safetensors import switch
from ._safetensors.switch import Settings

_lock = threading.RLock()


def _rebind(replacements: dict[int, object]) -> None:
    """Replaces each module global whose id is a key. It triggers no module's lazy import."""
    extension = switch.reference()
    for each in sys.modules.copy().values():
        if each is extension or not issubclass(type(each), ModuleType):
            continue
        names = object.__getattribute__(each, "__dict__")
        if names.get("__package__") == switch.__package__:
            continue
        for name, value in names.copy().items():
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def _apply(settings: Settings | None) -> Settings | None:
    """Returns the settings that were in force. None means disabled."""
    with _lock:
        previous = switch.settings
        if settings or previous:
            theirs = switch.reference()
            reading, writing = module("._safetensors.reading"), module("._safetensors.writing")
            ours = reading.safe_open, reading.deserialize, writing.serialize, writing.serialize_file
            pairs = [(getattr(theirs, each.__name__), each) for each in ours]
            switch.settings = settings
            _rebind({id(a): b for a, b in pairs} if settings else {id(b): a for a, b in pairs})
        return previous


def enable(
    *, verify: bool = True, checksums: bool = True, durable: bool = True
) -> AbstractContextManager[object]:
    """Sends this process's calls of safetensors through gmm, from now on and in every thread.

    That includes those of transformers, diffusers, peft, accelerate and huggingface_hub, whether
    they are imported before or after. It imports only safetensors. A forked child inherits the
    setting; a spawned process must make the call itself. As a context manager, the result restores
    what was in force before the call.

    The keywords are those of gmm's own loads and saves. `checksums=False` does not apply to a save
    that returns bytes.
    """
    undo = ExitStack()
    undo.callback(_apply, _apply(Settings(verify, checksums, durable)))
    return undo


def disable() -> None:
    """Undoes enable(), if that was called. Loaded tensors and open files stay valid."""
    _apply(None)


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)
