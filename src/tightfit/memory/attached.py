"""The tensors that a quantized weight of bitsandbytes carries as attributes: its scales and code books."""

from collections.abc import Iterator

from torch import Tensor, nn

# An 8-bit weight has "SCB" until its first forward, which moves that into its layer's "state".
_ATTRIBUTES = ("quant_state", "SCB", "state")


def holds_scales(value: object) -> bool:
    """Whether it is one of the plain objects in which bitsandbytes keeps tensors."""
    return type(value).__name__ in ("QuantState", "MatmulLtState")


def attached_to(holder: Tensor | nn.Module) -> Iterator[Tensor]:
    """They are neither parameters nor buffers, so no module lists them."""
    found = [value for name in _ATTRIBUTES if (value := vars(holder).get(name)) is not None]
    for value in found:
        if isinstance(value, Tensor):
            yield value
        elif holds_scales(value):
            found += vars(value).values()
