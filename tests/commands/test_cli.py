# SPDX-License-Identifier: GPL-2.0
"""The gmm command."""

import contextlib
import gzip
import json
import os
import pickle
import pty
import subprocess
import termios
import zipfile

import pytest
import reference
from conftest import BUILD, runner

HOSTILE = "a\x1b[2J\n\x9b"
ERASE = b"\r\x1b[K"


@pytest.fixture
def model(tmp_path):
    tensors = {
        "w": ("F32", [2, 3], bytes(range(24))),
        HOSTILE: ("U8", [], b"x"),
        "big": ("U8", [3_000_000], os.urandom(3_000_000)),
    }
    return reference.write(tmp_path / "model.safetensors", tensors, {"k": "v\0w"})


def check_against(gmm, path, want):
    listed = json.loads(gmm("ls", path, "--json").stdout)["tensors"]
    assert {t["name"]: (t["dtype"], t["shape"], t["bytes"]) for t in listed} == {
        name: (dtype, shape, len(data)) for name, (dtype, shape, data) in want.items()
    }
    for name, (_, _, data) in want.items():
        assert gmm("cat", path, name).stdout == data


def test_ls_and_cat_agree_with_the_reference(gmm, model):
    check_against(gmm, model, reference.read(model))
    assert json.loads(gmm("ls", "--json", model).stdout)["metadata"] == {"k": "v\0w"}


def test_files_from_other_writers(gmm, data):
    paths = sorted((data / "safetensors").rglob("*.safetensors"))
    assert paths
    for path in paths:
        check_against(gmm, path, reference.read(path))
        assert json.loads(gmm("verify", path, "--json").stdout)["verified"] == 0


def test_shards_from_another_writer(gmm, data):
    folder = data / "safetensors/sharded"
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    want = {name: reference.read(folder / file)[name] for name, file in files.items()}
    check_against(gmm, folder, want)


def test_a_file_from_torch_save(gmm, data):
    path = data / "safetensors/candle_fortran_3d.pth"
    assert b"torch.save" in gmm("ls", path, status=1).stderr


def test_verify_says_how_much_it_could_check(gmm, model):
    def tally():
        return json.loads(gmm("verify", model, "--json").stdout)

    none = {"tensors": 3, "bytes": 3_000_025, "verified": 0, "unchecked": 0, "ignored": 0}
    assert tally() == none | {"unchecked": 3}
    assert b"no checksums for 3" in gmm("verify", model, "--strict", status=1).stdout

    assert b"holds a NUL" in gmm("convert", model, model).stderr
    assert tally() == none | {"verified": 3}
    assert b"3 tensors match" in gmm("verify", model, "--strict").stdout

    sound = model.read_bytes()
    model.write_bytes(sound.replace(b'"big"', b'"bog"'))
    assert b"header is damaged" in gmm("verify", model, status=1).stderr
    pairs = json.loads(sound[8 : 8 + int.from_bytes(sound[:8], "little")])["__metadata__"]
    reference.write(model, reference.read(model), pairs)
    assert tally() == none | {"ignored": 3}
    assert b"another tool" in gmm("verify", model, "--strict", status=1).stdout

    model.write_bytes(sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:])
    for args in [("verify", model), ("load", model), ("cat", model, "big")]:
        assert b'"big" does not match' in gmm(*args, status=1).stderr
    gmm("load", model, "--no-verify")
    assert len(gmm("cat", model, "big", "--no-verify").stdout) == 3_000_000


def test_ls_cuts_long_metadata_and_hides_its_own(gmm, tmp_path):
    pairs = {HOSTILE: HOSTILE, "long": "x" * 2048, "gmm.format": "1"}
    path = reference.write(tmp_path / "a", {}, pairs)
    table = gmm("ls", path).stdout
    assert b"x... (2.0 KiB)\n" in table and b"gmm." not in table and b"\x1b" not in table
    table = gmm("ls", path, "--all").stdout
    assert b"x" * 2048 in table and b"gmm.format: 1\n" in table and b"\x1b" not in table
    assert json.loads(gmm("ls", path, "--all", "--json").stdout)["metadata"] == pairs


def on_terminal(args, columns=80, term="xterm"):
    """What the command writes to its standard error, if that is a terminal."""
    master, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    env, shown = dict(os.environ, TERM=term, GMM_DEVICE="host"), b""
    command = [BUILD / "bin/gmm", *args]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=terminal) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while piece := os.read(master, 4096):
                shown += piece
    os.close(master)
    assert child.returncode == 0, shown
    return shown


@pytest.mark.parametrize("line", ["load A", "verify A", "convert A B", "cache add A --folder B"])
def test_a_bar_shows_on_a_terminal_only_and_is_erased(gmm, tmp_path, line):
    paths = {"A": reference.write_zeroes(tmp_path / "a", 3 << 20), "B": tmp_path / "b"}
    args = [paths.get(word, word) for word in line.split()]
    *_, last, end = on_terminal(args).split(ERASE)
    assert b" 100% [" + b"#" * 24 + b"] 3.0 MiB of 3.0 MiB" in last and end == b""
    assert max(map(len, on_terminal(args, columns=30).split(ERASE))) == 29
    assert on_terminal(args, term="dumb") == b""
    assert gmm(*args).stderr == b""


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


def test_devices_that_are_not_there(gmm, model):
    assert (
        b"host, cuda or cuda:N, not tpu" in gmm("load", model, "--device", "tpu", status=2).stderr
    )
    assert b"cannot use cuda:99" in gmm("load", model, "--device", "cuda:99", status=1).stderr


def test_output_that_goes_wrong(gmm, model):
    with open("/dev/full", "wb") as full:
        assert b"No space" in gmm("cat", model, "big", status=1, stdout=full).stderr
    master, terminal = pty.openpty()
    assert b"terminal" in gmm("cat", model, "w", status=2, stdout=terminal).stderr
    os.close(master)
    os.close(terminal)
