# SPDX-License-Identifier: MIT
"""Downloads the weights that an hf:// name stands for into huggingface_hub's cache."""

import errno
import glob
import json
import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote

from ._errors import error
from ._listing import choose
from ._source import locate, name_of

_FORM = "hf://[datasets/]OWNER/NAME[@REVISION][/PATH]"
_NAME = re.compile(
    r"(?i:hf)://(?:(?P<kind>model|dataset|space)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_MANIFEST = "manifest.safetensors"


def _shards(index: str) -> set[str]:
    """A damaged index has none here, and the library says what is wrong with it."""
    try:
        with open(index, "rb") as file:
            return {posixpath.normpath(name) for name in json.load(file)["weight_map"].values()}
    except (AttributeError, KeyError, TypeError, ValueError):
        return set()


def download(url: str, variant: str | None) -> str:
    """Returns the local path of the file or the index."""
    shown = name_of(url)
    if not (parts := _NAME.fullmatch(url)):
        raise error(errno.EINVAL, f"{shown}: the form is {_FORM}")
    try:
        import huggingface_hub as hub
        from huggingface_hub.constants import HF_HUB_OFFLINE
    except ImportError:
        raise ImportError(f"{shown}: hf:// needs huggingface_hub; install it") from None
    repo, kind, path = parts["repo"], parts["kind"], (parts["path"] or "").strip("/")
    revision = parts["revision"] and unquote(parts["revision"])

    def fetch(names: Iterable[str]) -> str:
        """The first call fixes the commit, so that all files are of that one."""
        nonlocal revision
        patterns = [glob.escape(name) for name in names]
        snapshot: str = hub.snapshot_download(
            repo, repo_type=kind, revision=revision, allow_patterns=patterns
        )
        revision = os.path.basename(snapshot)
        return snapshot

    def read(name: str) -> bytes:
        name = posixpath.join(path, name)
        with open(os.path.join(fetch([name]), name), "rb") as file:
            return file.read()

    if HF_HUB_OFFLINE:
        return locate(os.path.join(fetch([]), path), variant)
    files = hub.list_repo_files(repo, repo_type=kind, revision=revision)
    if path not in files:
        names = [posixpath.basename(name) for name in files if posixpath.dirname(name) == path]
        if not names:
            raise error(errno.ENOENT, f"{shown}: the repository has no such file or directory")
        path = posixpath.join(path, choose(shown, names, variant, read))
    elif variant is not None:
        raise error(errno.EINVAL, f"{shown}: a variant needs a directory, and this is a file")

    local, directory = os.path.join(fetch([path]), path), posixpath.dirname(path)
    if path.endswith(".json"):
        fetch(posixpath.join(directory, name) for name in _shards(local))
    elif posixpath.basename(path) == _MANIFEST:
        beside = [name for name in files if posixpath.dirname(name) == directory]
        fetch(name for name in beside if name.endswith(".safetensors"))
    return local
