"""The torch dtypes that safetensors has, under its names for them."""

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_CONVERTIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def can_load(saved: torch.dtype, destination: torch.dtype) -> bool:
    """Precision may change on load. Integers and scaled 8-bit floats would change their meaning."""
    return saved == destination or (saved in _CONVERTIBLE and destination in _CONVERTIBLE)


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
