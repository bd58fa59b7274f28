# SPDX-License-Identifier: GPL-2.0
"""Turn the netlink spec into C that compiles only if the uapi headers agree with it."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

SIZES = {"pad": 0, "string": 0, "u32": 4, "u64": 8}


def constant(prefix: str, name: str) -> str:
    return (prefix + name).upper().replace("-", "_")


def constants(spec: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Every name that the spec implies, with its value."""
    for enum in spec["definitions"]:
        prefix = enum.get("name-prefix", f"gmm-{enum['name']}-")
        for i, entry in enumerate(enum["entries"]):
            yield constant(prefix, entry), 1 << i if enum["type"] == "flags" else i
    for prefix, items in (
        ("gmm-a-", spec["attribute-sets"][0]["attributes"]),
        ("gmm-cmd-", spec["operations"]["list"]),
    ):
        for i, item in enumerate(items, 1):
            yield constant(prefix, item["name"]), i
        yield constant(prefix, "max"), len(items)


def sent(operation: dict[str, Any]) -> list[str]:
    exchange = operation.get("do") or operation.get("dump") or {}
    message = operation.get("event") or exchange.get("reply") or {}
    return list(message.get("attributes", []))


def main() -> None:
    spec = yaml.safe_load(Path(sys.argv[1]).read_text(encoding="utf-8"))
    print('#include <linux/gmm.h>\n#include "spec.h"')
    for name, value in constants(spec):
        print(f'_Static_assert({name} == {value}, "the spec has {name} = {value}");')
    print("const struct spec spec = {")
    for i, attribute in enumerate(spec["attribute-sets"][0]["attributes"], 1):
        print(f"\t.size[{i}] = {SIZES[attribute['type']]},")
    for i, operation in enumerate(spec["operations"]["list"], 1):
        bits = [f"1ULL << {constant('gmm-a-', name)}" for name in sent(operation)]
        print(f"\t.sends[{i}] = {' | '.join(bits) or 0},")
    print("};")


if __name__ == "__main__":
    main()
