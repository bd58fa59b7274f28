# SPDX-License-Identifier: GPL-2.0
"""Translates PTX to C, as emulated kernels for the double.

usage: translate.py FILE ARCH, where FILE is PTX or an uncompressed fatbin, and ARCH a number as 90

It takes integer code, conversions and a little F32 arithmetic, without barriers, calls or shared
memory, and refuses anything else. That covers nvcc's front end and optimiser; it says nothing of
ptxas or the hardware.
"""

import re
import sys
from pathlib import Path

ENTRY = re.compile(r"\.visible \.entry (\w+)\((.*?)\)\s*\{(.*?)^\}", re.S | re.M)
PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[bsu](\d+) (\w+)(?:\[(\d+)\])?")
OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")
TYPE = re.compile(r"pred|[bsu](8|16|32|64)")

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# {0}, {1}... are the operands, cast to the instruction's type. Sums wrap, so they are unsigned.
FORMULAS = {
    "abs": "{0} < 0 ? -(uint64_t){0} : (uint64_t){0}",
    "add": "(uint64_t){0} + {1}",
    "and": "{0} & {1}",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "cvta.to.global": "{0}",
    "div": "{0} / {1}",
    "mad.lo": "(uint64_t){0} * {1} + {2}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "mov": "{0}",
    "mul.lo": "(uint64_t){0} * {1}",
    "neg": "-(uint64_t){0}",
    "not": "~{0}",
    "or": "{0} | {1}",
    "prmt": "permute({0}, {1}, {2})",
    "rem": "{0} % {1}",
    "selp": "{2} ? {0} : {1}",
    "sub": "(uint64_t){0} - {1}",
    "xor": "{0} ^ {1}",
}
# An ordered comparison is false for a NaN, and an unordered one true.
F32_FORMULAS = {
    "abs": "float_result(__builtin_fabsf({0}))",
    "add.rn": "float_result({0} + {1})",
    "mul.rn": "float_result({0} * {1})",
    "setp.gt": "{0} > {1}",
    "setp.gtu": "!({0} <= {1})",
    "setp.le": "{0} <= {1}",
    "setp.leu": "!({0} > {1})",
}
FLOAT_BITS = {"f64": 64, "f32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}
FLOAT = f"({'|'.join(FLOAT_BITS)})(x2)?"


class Unsupported(Exception):
    pass


def c_type(name: str) -> str:
    if not TYPE.fullmatch(name):
        raise Unsupported
    return "_Bool" if name == "pred" else f"{'' if name[0] == 's' else 'u'}int{name[1:]}_t"


def value(operand: str) -> str:
    """A register, a special register, a number, a parameter or an [address]."""
    operand = re.sub(r"%(n?ctaid|n?tid)\.", r"t->\1.", operand)
    if re.fullmatch(r"-?\d+", operand):
        return f"{operand}ULL"
    if re.fullmatch(r"0[fF][0-9A-Fa-f]{8}", operand):
        return f"0x{operand[2:]}ULL"
    return operand.strip("[]").replace("%", "").replace("$", "")


def elements(operand: str) -> list[str]:
    """Those of a {vector}, or the operand alone."""
    return [value(each) for each in re.findall(r"[^{},\s]+", operand)]


def access(words: list[str], operands: list[str]) -> str:
    """ld and st, of one element or a vector."""
    if not set(words[1:-1]) <= {"global", "param", "nc", "v2", "v4"}:
        raise Unsupported
    registers, address = operands if words[0] == "ld" else reversed(operands)
    each = elements(registers)
    vector = f"{c_type(words[-1])} v[{len(each)}]"
    memory = f"aligned({value(address)}, sizeof(v))"
    if words[0] == "st":
        return f"{{ {vector} = {{ {', '.join(each)} }}; memcpy({memory}, v, sizeof(v)); }}"
    results = " ".join(f"{register} = v[{i}];" for i, register in enumerate(each))
    return f"{{ {vector}; memcpy(v, {memory}, sizeof(v)); {results} }}"


def move_halves(result: str, source: str) -> str:
    """mov.b32 that packs or unpacks. A vector's first element is the lower half."""
    match elements(result), elements(source):
        case [whole], [low, high]:
            return f"{whole} = (uint16_t){low} | (uint32_t)(uint16_t){high} << 16;"
        case [low, high], [whole]:
            return f"{low} = (uint16_t){whole}, {high} = (uint16_t)({whole} >> 16);"
    raise Unsupported


def conversion(operation: str, kind: str, sources: list[str]) -> str:
    """cvt to a floating type. Of two sources, the first goes to the upper half."""
    if TYPE.fullmatch(kind) and (to := re.fullmatch(r"cvt\.(r[nmp])\.(f32|f64)", operation)):
        number = f"from_{'signed' if kind[0] == 's' else 'unsigned'}(({c_type(kind)}){sources[0]})"
        return f"to_float({number}, format_{to[2]}, ROUND_{to[1].upper()}, false)"
    to = re.fullmatch(rf"cvt(?:\.rn)?(\.satfinite)?\.{FLOAT}", operation)
    source = re.fullmatch(FLOAT, kind)
    if not to or not source:
        raise Unsupported
    if source[2]:
        sources = [f"{sources[0]} >> {FLOAT_BITS[source[1]]}", sources[0]]
    formats = f"&format_{source[1]}, &format_{to[2]}, {int(bool(to[1]))}"
    results = [f"convert({each}, {formats})" for each in sources]
    return f"{results[0]} << {FLOAT_BITS[to[2]]} | {results[1]}" if to[3] else results[0]


def formula(operation: str, kind: str, sources: list[str]) -> str:
    if re.fullmatch(rf"cvt.*\.{FLOAT}", operation):
        return conversion(operation, kind, sources)
    if kind == "f32" and operation in F32_FORMULAS:
        return F32_FORMULAS[operation].format(*(f"as_float({source})" for source in sources))
    if kind == "f32" and operation in ("mov", "selp"):
        kind = "b32"
    typed = [f"({c_type(kind)})({source})" for source in sources]
    match operation.split("."):
        case ["setp", comparison] if comparison in COMPARISONS:
            return f"{typed[0]} {COMPARISONS[comparison]} {typed[1]}"
        case ["cvt", to]:
            return f"({c_type(to)}){typed[0]}"
        case ["mul", "wide"]:
            return f"(uint64_t){typed[0]} * {typed[1]}"
        case ["clz"]:
            return f"leading_zeros({typed[0]}, {kind[1:]})"
        case ["shl"]:
            return f"shift_left({typed[0]}, {sources[1]})"
        case ["shr"]:
            return f"shift_right{'_signed' * (kind[0] == 's')}({typed[0]}, {sources[1]})"
        case ["not"] if kind == "pred":
            return f"!{typed[0]}"
        case _ if operation in FORMULAS:
            return FORMULAS[operation].format(*typed)
    raise Unsupported


def statement(line: str) -> str:
    if line.endswith(":"):
        return f"{value(line)};"
    opcode, _, rest = line.removesuffix(";").replace("\t", " ").partition(" ")
    if opcode.startswith("@"):
        return f"if ({value(opcode[1:])}) {statement(rest.strip())}"
    if registers := re.fullmatch(r"\.reg\s+\.(?:pred|[bf]\d+)\s+%(\w+)<(\d+)>;", line):
        return f"uint64_t {', '.join(f'{registers[1]}{i}' for i in range(int(registers[2])))};"
    words, operands = opcode.split("."), OPERAND.findall(rest)
    if opcode == ".pragma":
        return ""
    if opcode == "ret":
        return "return;"
    if words[0] == "bra":
        return f"goto {value(operands[0])};"
    if words[0] in ("ld", "st"):
        return access(words, operands)
    if opcode == "mov.b32" and "{" in rest:
        return move_halves(*operands)
    if not operands or "{" in rest:
        raise Unsupported
    result, *sources = map(value, operands)
    return f"{result} = {formula('.'.join(words[:-1]), words[-1], sources)};"


def entry(name: str, parameters: str, body: str) -> list[str]:
    head = "const struct thread *t, const char *args, const struct param *params"
    lines, sizes = [f"static void {name}({head})", "{"], []
    for i, (bits, parameter, count) in enumerate(PARAMETER.findall(parameters)):
        lines.append(f"\tuint64_t {parameter} = (uintptr_t)args + params[{i}].offset;")
        sizes.append(str(int(bits) // 8 * int(count or 1)))
    for line in filter(None, map(str.strip, body.splitlines())):
        try:
            lines.append(f"\t{statement(line)}")
        except Unsupported:
            sys.exit(f"{name}: cannot translate {line!r}; add it to {__file__}")
    return [*lines, "}", f"PTX_EMULATED_KERNEL({name}, {', '.join(sizes)});"]


def main(path: str, arch: str) -> None:
    module = rb"\.version \S+\s+\.target sm_%d\b[^\0]*" % int(arch)
    ptx = re.search(module, Path(path).read_bytes())
    entries = ENTRY.findall(re.sub(r"//.*", "", ptx[0].decode())) if ptx else []
    if not entries:
        sys.exit(f"{path} has no uncompressed PTX for sm_{arch} with an entry point")
    print('#include "ptx/ptx.h"', *(line for each in entries for line in entry(*each)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
