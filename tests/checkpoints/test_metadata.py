# SPDX-License-Identifier: GPL-2.0
"""Files whose gmm.* keys were written from Documentation/formats.rst, and not by gmm."""

import json
import struct

import pytest
import reference
from gmm_keys import TENSORS, keys, view


def test_checksums_and_views_are_read(gmm, tmp_path):
    path = reference.write(tmp_path / "a", TENSORS, keys(TENSORS, turned=view()))
    gmm("load", path)
    assert gmm("cat", path, "turned").stdout == struct.pack("<4H", 1, 4, 2, 5)

    path.write_bytes(path.read_bytes().replace(b"tail!", b"tail?"))
    assert b'"long" does not match its checksum' in gmm("load", path, status=1).stderr


def test_keys_that_were_carried_over_to_other_tensors_are_ignored(gmm, tmp_path):
    edited = TENSORS | {"grid": ("U16", [3], b"abcdef")}
    pairs = keys(TENSORS, turned=view()) | {"gmm.header_checksum": "whitespace"}
    path = reference.write(tmp_path / "a", edited, pairs)
    assert json.loads(gmm("load", path, "--json").stdout)["tensors"] == len(edited)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ({"v": view(offset=2)}, 'reaches outside "grid"'),
        ({"v": view(offset=-1)}, "a tensor's name, an offset"),
        ({"v": view(strides=[1, 2**62])}, 'view "v"'),
        ({"v": view(strides=[-1, 3])}, 'view "v"'),
        ({"v": view(strides=[1])}, "a shape and strides"),
        ({"v": view(of="v")}, 'no tensor "v"'),
        ({"long": view()}, "a tensor has that name"),
    ],
)
def test_a_wrong_view_is_refused(gmm, tmp_path, views, message):
    path = reference.write(tmp_path / "a", TENSORS, keys(TENSORS, **views))
    assert message.encode() in gmm("load", path, status=1).stderr


def test_too_few_checksums_are_refused(gmm, tmp_path):
    path = reference.write(tmp_path / "a", TENSORS, keys(TENSORS) | {"gmm.checksums": "0" * 16})
    assert b"its data needs 48" in gmm("load", path, status=1).stderr


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'offset\\": 1', b'offset\\": 0'),
        (b"turned", b"turnee"),
        (b'"gmm.views"', b'"gmm.viewr"'),
        (b"gmm.views_checksum", b"gmm.views_checksul"),
    ],
)
def test_damage_to_the_views_is_found(gmm, tmp_path, old, new, checksums):
    pairs = keys(TENSORS, turned=view())
    if not checksums:
        del pairs["gmm.checksums"]
    path = reference.write(tmp_path / "a", TENSORS, pairs)
    gmm("verify", path)
    path.write_bytes(path.read_bytes().replace(old, new))
    assert b"header is damaged" in gmm("verify", path, status=1).stderr


def test_without_a_header_checksum_other_tensors_may_be_damage(gmm, tmp_path):
    path = reference.write(tmp_path / "a", TENSORS, keys(TENSORS, turned=view()))
    assert not gmm("load", path).stderr
    path.write_bytes(path.read_bytes().replace(b'"U16"', b'"I16"'))
    for args in [
        ("ls", path),
        ("load", path),
        ("cat", path, "grid"),
        ("cache", "add", path, "--folder", tmp_path / "cache"),
        ("convert", path, tmp_path / "b"),
    ]:
        assert b"header is damaged, or another tool" in gmm(*args, status=1).stderr
    assert not (tmp_path / "b").exists()
    gmm("convert", path, tmp_path / "b", "--no-verify")


@pytest.mark.parametrize("key", ["gmm.checksums", "gmm.views", "gmm.views_checksum"])
def test_a_key_without_the_layout_is_damage(gmm, tmp_path, key):
    path = reference.write(tmp_path / "a", TENSORS, {key: keys(TENSORS, turned=view())[key]})
    assert b"but no gmm.layout" in gmm("load", path, status=1).stderr
