# SPDX-License-Identifier: GPL-2.0
"""gmm verify, and the verification that load and cat do."""

import json

import reference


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
