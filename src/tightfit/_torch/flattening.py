"""What a tensor subclass says that it is made of."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def flattened(value: Any) -> tuple[dict[str, Any], Any] | None:
    """Its inner tensors by name, and its other attributes. None for anything that does not tell."""
    if not isinstance(value, Tensor) or not is_traceable_wrapper_subclass(value):
        return None
    names, context = value.__tensor_flatten__()
    return {name: getattr(value, name) for name in names}, context
