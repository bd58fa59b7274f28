# SPDX-License-Identifier: MIT
"""The element types of safetensors."""

import enum

from . import _abi as c


@c.enum("GMM_")
class DType(enum.IntEnum):
    BOOL = 1
    F4 = 2
    F6_E2M3 = 3
    F6_E3M2 = 4
    U8 = 5
    I8 = 6
    F8_E5M2 = 7
    F8_E4M3 = 8
    F8_E8M0 = 9
    F8_E4M3FNUZ = 10
    F8_E5M2FNUZ = 11
    I16 = 12
    U16 = 13
    F16 = 14
    BF16 = 15
    I32 = 16
    U32 = 17
    F32 = 18
    C64 = 19
    F64 = 20
    I64 = 21
    U64 = 22

    @property
    def bits(self) -> int:
        return BITS[self]


BITS: dict[int, int] = {dtype: c.gmm_dtype_bits(dtype) for dtype in DType}

# DLPack's DLDataTypeCode of each.
DLPACK_CODES: dict[int, int] = {
    **dict.fromkeys([DType.I8, DType.I16, DType.I32, DType.I64], 0),
    **dict.fromkeys([DType.U8, DType.U16, DType.U32, DType.U64], 1),
    **dict.fromkeys([DType.F16, DType.F32, DType.F64], 2),
    DType.BF16: 4,
    DType.C64: 5,
    DType.BOOL: 6,
    DType.F8_E4M3: 10,
    DType.F8_E4M3FNUZ: 11,
    DType.F8_E5M2: 12,
    DType.F8_E5M2FNUZ: 13,
    DType.F8_E8M0: 14,
    DType.F6_E2M3: 15,
    DType.F6_E3M2: 16,
    DType.F4: 17,
}

# PyTorch's names. NumPy or ml_dtypes uses the same ones, except for F4.
NAMES = {
    DType.BOOL: "bool",
    DType.F4: "float4_e2m1fn_x2",
    DType.U8: "uint8",
    DType.I8: "int8",
    DType.F8_E5M2: "float8_e5m2",
    DType.F8_E4M3: "float8_e4m3fn",
    DType.F8_E8M0: "float8_e8m0fnu",
    DType.F8_E4M3FNUZ: "float8_e4m3fnuz",
    DType.F8_E5M2FNUZ: "float8_e5m2fnuz",
    DType.I16: "int16",
    DType.U16: "uint16",
    DType.F16: "float16",
    DType.BF16: "bfloat16",
    DType.I32: "int32",
    DType.U32: "uint32",
    DType.F32: "float32",
    DType.C64: "complex64",
    DType.F64: "float64",
    DType.I64: "int64",
    DType.U64: "uint64",
}
