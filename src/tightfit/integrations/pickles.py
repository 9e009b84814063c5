"""Carries, inside a tightfit checkpoint, the objects that a library expects to be pickled.

Tensors and plain values stay as they are, so that they are written once, checked, and readable without
running any code.
"""

import io
import pickle
from typing import Any

import torch

from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.tree import MAPPINGS, SCALARS

_MARK = "tightfit.pickle"


def packed(value: Any) -> Any:
    """Return `value` with each part that `save` would refuse as a pair of `_MARK` and its pickle."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, torch.Tensor):
        return value
    if kind in MAPPINGS and all(type(name) in SCALARS for name in value):
        return kind({name: packed(child) for name, child in value.items()})
    if kind in (list, tuple):
        return kind(map(packed, value))
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return _MARK, buffer.getvalue()


def unpacked(value: Any, weights_only: bool | None, where: str) -> Any:
    """Invert `packed`. `weights_only` is `torch.load`'s, and `where` names `value` in errors."""
    kind = type(value)
    if kind is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == _MARK:
        try:
            return torch.load(io.BytesIO(value[1]), map_location="cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{where} is a pickled object that torch.load refuses; if you trust the checkpoint, "
                "pass weights_only=False beside ckpt_path, or allow its class with "
                "torch.serialization.add_safe_globals"
            ) from error
    if kind in MAPPINGS:
        return kind({name: unpacked(child, weights_only, f"{where}/{name}") for name, child in value.items()})
    if kind in (list, tuple):
        return kind(unpacked(child, weights_only, f"{where}/{index}") for index, child in enumerate(value))
    return value
