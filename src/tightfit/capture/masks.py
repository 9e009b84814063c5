"""Takes needless masks out of attention.

Traced code cannot look at values, so it builds a dense mask even where eager code would notice that
none is needed. That costs quadratic memory and the fastest kernels. So each step first computes only
the masks and classifies them, and then runs a graph from which the needless ones are gone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tightfit.capture.ops import Expr, Graph, Op, substituted, without_dead
from tightfit.device.backends import backend_of, main_device

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WHOLE_ELEMENTS = 1 << 25
_BANDS = 16


class MaskKind(Enum):
    """What a mask turned out to allow: everything, the lower triangle, or something else."""

    OPEN = 0
    CAUSAL = 1
    OTHER = 2


@dataclass(frozen=True)
class Probe:
    """The part of a graph that computes its masks."""

    ops: tuple[Op, ...]
    masks: tuple[Op, ...]


@dataclass(frozen=True)
class Recipe:
    """How one call of a graph computes a mask."""

    op: Op
    given: Mapping[Op, Any]  # the graph's inputs and constants
    sizes: Mapping[Expr, int]


def _arguments(op: Op) -> dict[str, Any]:
    return {**dict(zip(_POSITIONAL, op.args, strict=False)), **op.kwargs}


def _mask_of(op: Op) -> Op | None:
    if op.target is not scaled_dot_product_attention:
        return None
    arguments = _arguments(op)
    mask, query, key = arguments.get("attn_mask"), arguments["query"], arguments["key"]
    if mask is None or arguments.get("is_causal") or None in (mask.spec, query.spec, key.spec):
        return None
    # A mask that is broadcast over queries can be open, but its look says nothing about causality.
    return mask if len(mask.spec.shape) > 1 else None


def probe_of(graph: Graph) -> Probe:
    """The masks that are cheap and safe to compute ahead of the graph, and the operations that do so."""
    written = {storage for op in graph.ops for storage in op.writes}
    safe = {op for op in (*graph.inputs, *graph.constants, *graph.numbers) if not op.storages & written}
    if any(op.effect for op in graph.ops):
        return Probe((), ())
    for op in graph.ops:
        impure = op.heavy or op.random or op.asserts or op.foreign or op.writes or op.storages & written
        if not (impure or op.differentiable) and all(r in safe and not r.differentiable for r in op.reads):
            safe.add(op)
    found = (_mask_of(op) for op in graph.ops)
    masks = tuple(dict.fromkeys(m for m in found if m is not None and m in safe and not m.differentiable))
    return Probe(without_dead([op for op in graph.ops if op in safe], masks), masks)


def classify(masks: Sequence[Tensor]) -> tuple[MaskKind, ...]:
    """The host waits for the device once, however many masks there are."""
    device = main_device(mask.device for mask in masks)
    facts = torch.stack([facts_of(mask).to(device) for mask in masks]).tolist()
    return tuple(kind_from(own, mask.shape) for own, mask in zip(facts, masks, strict=True))


def kind_from(facts: Sequence[bool], shape: Sequence[int]) -> MaskKind:
    return (
        MaskKind.OPEN
        if facts[0]
        else MaskKind.CAUSAL
        if facts[1] and shape[-2] == shape[-1]
        else MaskKind.OTHER
    )


def facts_of(mask: Tensor) -> Tensor:
    """Whether it allows everything, and whether it allows just the lower triangle."""
    # Look once at what is only broadcast.
    rows, columns = mask.shape[-2:]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:-2])]
    # Comparing takes three more tensors of the compared size, so a large mask goes by bands of rows.
    height = max(1, rows if mask.numel() <= _WHOLE_ELEMENTS else -(-rows // _BANDS))
    found = []
    for first in range(0, max(1, rows), height):
        band = mask[..., first : first + height, :]
        lower = torch.ones(band.shape[-2], columns, dtype=torch.bool, device=mask.device).tril_(first)
        found.append(compared(band, lower))
    return found[0] if len(found) == 1 else torch.stack(found).all(0)


def compared(mask: Tensor, lower: Tensor) -> Tensor:
    """Whether it allows everything, and whether it allows just what `lower` does."""
    if mask.dtype is torch.bool:
        allowed, blocked = mask, ~mask
    else:
        allowed, blocked = mask == 0, mask <= torch.finfo(mask.dtype).min
    return torch.stack([allowed.all(), torch.where(lower, allowed, blocked).all()])


def specialised(graph: Graph, probe: Probe, kinds: Sequence[MaskKind]) -> Graph:
    kind_of = dict(zip(probe.masks, kinds, strict=True))
    renamed: dict[Op, Op] = {}

    def rename(item: Any) -> Any:
        return renamed.get(item, item) if isinstance(item, Op) else item

    for op in graph.ops:
        args, kwargs = op.args, op.kwargs
        mask = _mask_of(op)
        if mask is not None and kind_of.get(mask, MaskKind.OTHER) is not MaskKind.OTHER:
            args, kwargs = (
                (),
                {**_arguments(op), "attn_mask": None, "is_causal": kind_of[mask] is MaskKind.CAUSAL},
            )
            key, value = _unrepeated(kwargs["key"]), _unrepeated(kwargs["value"])
            if key is not None and value is not None and key.spec.shape[1] == value.spec.shape[1]:  # type: ignore[union-attr]
                kwargs.update(key=key, value=value, enable_gqa=True)
        renamed[op] = replace(op, args=substituted(args, rename), kwargs=dict(substituted(kwargs, rename)))
    outputs = substituted(graph.outputs, rename)
    return replace(graph, ops=without_dead(list(renamed.values()), outputs), outputs=outputs)


def _unrepeated(op: Op) -> Op | None:
    """`heads`, if `op` is `heads[:, :, None].expand(...).reshape(...)`: each head repeated for its group."""
    if op.target != "reshape" or (expanded := op.args[0]).target != "expand":
        return None
    indexed = expanded.args[0]
    whole = slice(None)
    if indexed.name != "getitem" or indexed.args[1] != (whole, whole, None, whole, whole):
        return None
    heads = indexed.args[0]
    if op.spec is None or heads.spec is None or len(heads.spec.shape) != 4:
        return None
    batch, count, length, width = heads.spec.shape
    repeats = expanded.spec.shape[2]
    if expanded.spec.shape != (batch, count, repeats, length, width):
        return None
    # Without a fused kernel for grouped heads, attention would fall back to a quadratic one.
    supported = backend_of(heads.spec.device).groups_heads(heads.spec.dtype)
    return heads if supported and op.spec.shape == (batch, count * repeats, length, width) else None
