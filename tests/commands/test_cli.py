# SPDX-License-Identifier: GPL-2.0
"""What all of gmm's commands share: usage, help, errors and escaped output."""

import gzip
import os
import pickle
import pty
import zipfile

import pytest
from sample_model import HOSTILE


def test_names_stay_text(gmm, model):
    table = gmm("ls", model).stdout.decode()
    assert "a\\x1b[2J\\x0a\\xc2\\x9b\n" in table
    assert table.endswith("3 tensors, 2.9 MiB\n")
    assert gmm("ls", model, "--json").stdout.isascii()
    assert b"\x1b" not in gmm("cat", model, HOSTILE + "?", status=1).stderr
    assert b"\x1b" not in gmm(HOSTILE, status=2).stderr


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/notes.txt", b"")


WRONG = {
    "No such file": lambda path: None,
    "directory": os.mkdir,
    "not a regular file": os.mkfifo,
    "zip archive": write_zip,
    "empty": b"",
    "truncated after 3 bytes": b"\x10\0\0",
    "inside a header": b'\x40\0\0\0\0\0\0\0{"w"',
    "zeroes": bytes(4096),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>",
    "GGUF": b"GGUF\3\0\0\0" + bytes(64),
    "pickle": pickle.dumps({"w": 1.0}, protocol=2),
    "gzip": gzip.compress(bytes(64), mtime=1 << 30),
    "unpack it": gzip.compress(bytes(64), mtime=0),
    "JSON text": b'{"weight_map": {}}',
    "not a safetensors file": b"Entry not found",
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_file_names_its_cause(gmm, tmp_path_factory, cause):
    path = tmp_path_factory.mktemp("case") / "model.safetensors"
    if callable(WRONG[cause]):
        WRONG[cause](path)
    else:
        path.write_bytes(WRONG[cause])
    for args in [("ls", path), ("ls", path, "--json"), ("cat", path, "w"), ("load", path)]:
        done = gmm(*args, status=1)
        assert done.stdout == b""
        assert done.stderr.decode().startswith(f"gmm: {path}: ")
        assert cause in done.stderr.decode()


def test_a_header_whose_length_is_gzips_magic_opens(gmm, tmp_path):
    length = 0x088B1F
    (tmp_path / "a").write_bytes(length.to_bytes(8, "little") + b"{}".ljust(length))
    gmm("ls", tmp_path / "a")


def test_a_cut_download(gmm, model):
    size = model.stat().st_size
    os.truncate(model, size - 1)
    assert f"{size - 1} of its {size} bytes" in gmm("load", model, status=1).stderr.decode()


@pytest.mark.parametrize(
    "line",
    ["", "frob", "ls", "ls a b", "ls a --device host", "ls a -x", "cat a", "load a --device"]
    + ["cache", "cache frob", "cache ls a", "cache prune --budget 0", "load a --dtype i8"]
    + [
        "convert a",
        "convert a b --shard-size 5X",
        "ls a --js",
        "load a --dev host",
        "load a --dt=f16",
    ]
    + ["load a --device=", "load a --device cuda:", "doctor --folder=", "graph replay a --save="],
)
def test_bad_usage(gmm, line):
    done = gmm(*line.split(), status=2)
    assert done.stdout == b"" and b"Usage" in done.stderr


@pytest.mark.parametrize("line", ["cache rm", "cache rm a --all", "load a --budget 1G"])
def test_options_that_do_not_go_together(gmm, line):
    assert b" --" in gmm(*line.split(), status=2).stderr


def test_help(gmm):
    assert b"gmm cache prune" in gmm("--help").stdout
    options = gmm("convert", "--help").stdout
    assert b"--shard-size SIZE" in options and b"--budget" not in options


def test_output_that_goes_wrong(gmm, model):
    with open("/dev/full", "wb") as full:
        assert b"No space" in gmm("cat", model, "big", status=1, stdout=full).stderr
    master, terminal = pty.openpty()
    assert b"terminal" in gmm("cat", model, "w", status=2, stdout=terminal).stderr
    os.close(master)
    os.close(terminal)
