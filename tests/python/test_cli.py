# SPDX-License-Identifier: GPL-2.0
"""The gmm command."""

import gzip
import json
import os
import pickle
import pty
import zipfile

import pytest
import reference
from conftest import runner

HOSTILE = "a\x1b[2J\n\x9b"


@pytest.fixture
def model(tmp_path):
    tensors = {
        "w": ("F32", [2, 3], bytes(range(24))),
        HOSTILE: ("U8", [], b"x"),
        "big": ("U8", [3_000_000], os.urandom(3_000_000)),
    }
    return reference.write(tmp_path / "model.safetensors", tensors, {"k": "v\0w"})


def check_against_reference(gmm, path):
    want = reference.read(path)
    listed = json.loads(gmm("ls", path, "--json").stdout)["tensors"]
    assert {t["name"]: (t["dtype"], t["shape"], t["bytes"]) for t in listed} == {
        name: (dtype, shape, len(data)) for name, (dtype, shape, data) in want.items()
    }
    for name, (_, _, data) in want.items():
        assert gmm("cat", path, name).stdout == data


def test_ls_and_cat_agree_with_the_reference(gmm, model):
    check_against_reference(gmm, model)
    assert json.loads(gmm("ls", "--json", model).stdout)["metadata"] == {"k": "v\0w"}


def test_files_from_other_writers(gmm, data):
    paths = sorted((data / "safetensors").rglob("*.safetensors"))
    assert paths
    for path in paths:
        check_against_reference(gmm, path)


def test_names_stay_text(gmm, model):
    table = gmm("ls", model).stdout.decode()
    assert "a\\x1b[2J\\x0a\\xc2\\x9b\n" in table
    assert table.endswith("3 tensors, 2.9 MiB\n")
    assert gmm("ls", model, "--json").stdout.isascii()
    assert b"\x1b" not in gmm("cat", model, HOSTILE + "?", status=1).stderr
    assert b"\x1b" not in gmm(HOSTILE, status=2).stderr


def test_load_reports_what_it_loaded(model, device):
    report = json.loads(runner("bin/gmm", device)("load", model, "--json").stdout)
    assert report["device"].startswith(device)
    assert (report["tensors"], report["bytes"]) == (3, 3_000_025)
    assert report["bytes_per_second"] == pytest.approx(report["bytes"] / report["seconds"])


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"")


WRONG = {
    "No such file": lambda path: None,
    "folder": os.mkdir,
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
    "gzip": gzip.compress(bytes(64)),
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


def test_a_cut_download(gmm, model):
    size = model.stat().st_size
    os.truncate(model, size - 1)
    assert f"{size - 1} of its {size} bytes" in gmm("load", model, status=1).stderr.decode()


@pytest.mark.parametrize(
    "line",
    ["", "frob", "ls", "ls a b", "ls a --device host", "ls a -x", "cat a", "load a --device"],
)
def test_bad_usage(gmm, line):
    done = gmm(*line.split(), status=2)
    assert done.stdout == b"" and b"Usage" in done.stderr


def test_devices_that_are_not_there(gmm, model):
    assert b"unknown device" in gmm("load", model, "--device", "tpu", status=2).stderr
    assert b"cannot use cuda:99" in gmm("load", model, "--device", "cuda:99", status=1).stderr


def test_output_that_goes_wrong(gmm, model):
    with open("/dev/full", "wb") as full:
        assert b"No space" in gmm("cat", model, "big", status=1, stdout=full).stderr
    master, terminal = pty.openpty()
    assert b"terminal" in gmm("cat", model, "w", status=2, stdout=terminal).stderr
    os.close(master)
    os.close(terminal)
