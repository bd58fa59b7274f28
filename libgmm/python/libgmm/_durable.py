# SPDX-License-Identifier: MIT
"""fsync() by name, for the files and directories of a checkpoint that the library did not write."""

import errno
import os


def sync(path: str | os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as failure:
        if failure.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)


def sync_tree(directory: str) -> None:
    for entry in list(os.scandir(directory)):
        if entry.is_dir(follow_symlinks=False):
            sync_tree(entry.path)
        elif entry.is_file(follow_symlinks=False):
            sync(entry.path)
    sync(directory)
