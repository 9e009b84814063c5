"""Chooses which of ATen's kernels to wrap, and how. The wrappers are in aten/."""

import re
from collections.abc import Iterator
from enum import IntEnum
from types import ModuleType

import torch
from torch._ops import OpOverload

from cudasim import attention, native, references


class Shapes(IntEnum):
    """How the results get their shapes. aten/device_kernels.cpp has the same numbers."""

    FROM_HOST_CODE = 0
    FROM_REFERENCE = 1
    FROM_VALUES = 2


# These touch no values.
_BOOKKEEPING = re.compile(
    r"empty(_strided)?|resize_|set_|is_set_to|is_pinned|record_stream|_efficientzerotensor|_reshape_alias"
    r"|_fused_sdp_choice|_use_cudnn.*|_nested.*|.*sparse.*"
)
# On the device these are a plain copy, which the runtime does.
_COPIES = {"_local_scalar_dense", "_conj_copy"}
_NEEDS_CUDNN = {"cudnn_convolution", "cudnn_convolution_transpose", "convolution_backward"}
_DEPENDS_ON_VALUES = re.compile(
    r"aten::(equal|nonzero|masked_select|_unique2?|unique_dim|unique_(dim_)?consecutive|bincount"
    r"|repeat_interleave\.Tensor)"
)


def _operators(key: str) -> Iterator[tuple[OpOverload, str, str]]:
    """Those with a kernel for this device, each with its name and its overload's."""
    # One copy_ serves all devices, so it is registered for none.
    for full_name in {*torch._C._dispatch_get_registrations_for_dispatch_key(key), "aten::copy_"}:
        if full_name.startswith("aten::"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not (op.is_view or _BOOKKEEPING.fullmatch(name)):
                yield op, name, overload


def _shapes_of(op: OpOverload, name: str) -> Shapes:
    if _DEPENDS_ON_VALUES.fullmatch(op.name()):
        return Shapes.FROM_VALUES
    return Shapes.FROM_REFERENCE if name in _NEEDS_CUDNN else Shapes.FROM_HOST_CODE


def install(_: ModuleType) -> None:
    references.define_all()
    attention.define_all()
    for op, name, overload in _operators("CUDA"):
        if name not in _COPIES:
            names = f"aten::{name}", overload, f"{references.namespace_of(op)}::{name}"
            native.aten().sim_wrap_device_kernel(*(text.encode() for text in names), _shapes_of(op, name))
    for _op, name, overload in _operators("CPU"):
        native.aten().sim_wrap_host_kernel(f"aten::{name}".encode(), overload.encode())
    # cuDNN plans its attention on the card. Flash attention takes its place.
    torch.backends.cuda.enable_cudnn_sdp(False)
