"""Estimates of what one operator takes: arithmetic and memory traffic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from tightfit import _torch
from tightfit.capture.ops import Expr, Spec
from tightfit.device.rates import Rates
from tightfit.variants.nodes import PRODUCTS, is_part, is_random, is_view, operands, tensors

_FUSED_SHARE = 0.15  # of an element-wise operator's time that is left once Inductor has fused it
_RANDOM_PASSES = 4  # drawing a tensor takes about as long as this many passes over it


@dataclass(frozen=True)
class Work:
    """The arithmetic and the memory traffic of one operator."""

    flops: Expr = 0
    half: bool = False
    moved_bytes: Expr = 0
    fusible: bool = False
    malloc_bytes: tuple[Expr, ...] = ()  # of its results

    def ns(self, rates: Rates, size: Callable[[Expr], int], fused: bool) -> float:
        arithmetic = size(self.flops) / (rates.half_flops_per_ns if self.half else rates.flops_per_ns)
        alone = max(arithmetic, size(self.moved_bytes) / rates.bytes_per_ns) + rates.launch_ns
        alone += sum(rates.malloc_ns(size(nbytes)) for nbytes in self.malloc_bytes)
        return alone * _FUSED_SHARE if fused and self.fusible else alone


def _distinct_bytes(spec: Spec) -> Expr:
    return (
        math.prod(n for n, step in zip(spec.shape, spec.stride, strict=True) if step != 0)
        * spec.dtype.itemsize
    )


def work_of(node: fx.Node) -> Work:
    if "work" not in node.meta:
        free = node.op != "call_function" or is_view(node) or is_part(node) or not tensors(node)
        node.meta["work"] = Work(fusible=True) if free else _work(node)
    return node.meta["work"]


def _work(node: fx.Node) -> Work:
    name = _torch.operator_name(node.target)
    results = [Spec.of(tensor) for tensor in tensors(node)]
    given = [
        Spec.of(a.meta["val"]) if isinstance(a, fx.Node) and len(tensors(a)) == 1 else None for a in node.args
    ]
    specs: Any = given
    flops: Expr = 0
    if name in PRODUCTS:
        flops = 2 * math.prod(results[0].shape) * specs[PRODUCTS[name]].shape[-1]
    elif name == "convolution":
        flops = 2 * math.prod(results[0].shape) * math.prod(specs[1].shape[1:])
    elif name == "convolution_backward":
        flops = 4 * math.prod(specs[0].shape) * math.prod(specs[2].shape[1:])
    elif "attention" in name:
        query, key = specs[1:3] if "backward" in name else specs[:2]
        flops = (10 if "backward" in name else 4) * math.prod(query.shape) * key.shape[-2]
    read = [] if name in ("embedding", "index") else [Spec.of(tensor) for tensor in operands(node)]
    moved = sum(map(_distinct_bytes, [*read, *results])) * (_RANDOM_PASSES if is_random(node) else 1)
    made = tuple(spec.nbytes for spec in results)
    return Work(flops, results[0].dtype.itemsize == 2, moved, flops == 0 and not is_random(node), made)
