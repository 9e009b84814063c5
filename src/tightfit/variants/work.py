"""Estimates of what one operator takes: arithmetic, memory traffic, and scratch space inside its kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tightfit import _torch
from tightfit.capture.ops import Expr, Spec
from tightfit.device.rates import Rates
from tightfit.variants.nodes import is_part, is_pointwise, is_random, is_view, tensors

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0}  # where the left matrix is
# They read their inputs through strides, or not at all.
_WITHOUT_SCRATCH = {"cat", "stack", "clone", "copy", "_to_copy", "sum", "mean", "amax", "index", "embedding"}
_FUSED_SHARE = 0.15  # of an element-wise operator's time that is left once Inductor has fused it
_RANDOM_PASSES = 4  # drawing a tensor takes about as long as this many passes over it


@dataclass(frozen=True)
class Work:
    flops: Expr = 0
    half: bool = False
    moved_bytes: Expr = 0
    fusible: bool = False
    malloc_bytes: tuple[Expr, ...] = ()  # of its results on the CPU

    def ns(self, rates: Rates, size: Callable[[Expr], int], fused: bool) -> float:
        arithmetic = size(self.flops) / (rates.half_flops_per_ns if self.half else rates.flops_per_ns)
        alone = max(arithmetic, size(self.moved_bytes) / rates.bytes_per_ns) + rates.launch_ns
        alone += sum(rates.malloc_ns(size(nbytes)) for nbytes in self.malloc_bytes)
        return alone * _FUSED_SHARE if fused and self.fusible else alone


def _operands(node: fx.Node) -> list[Tensor]:
    return [tensor for read in node.all_input_nodes for tensor in tensors(read)]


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
    if name in _PRODUCTS:
        flops = 2 * math.prod(results[0].shape) * specs[_PRODUCTS[name]].shape[-1]
    elif name == "convolution":
        flops = 2 * math.prod(results[0].shape) * math.prod(specs[1].shape[1:])
    elif name == "convolution_backward":
        flops = 4 * math.prod(specs[0].shape) * math.prod(specs[2].shape[1:])
    elif "attention" in name:
        query, key = specs[1:3] if "backward" in name else specs[:2]
        flops = (10 if "backward" in name else 4) * math.prod(query.shape) * key.shape[-2]
    read = [] if name in ("embedding", "index") else [Spec.of(tensor) for tensor in _operands(node)]
    moved = sum(map(_distinct_bytes, [*read, *results])) * (_RANDOM_PASSES if is_random(node) else 1)
    on_cpu = tuple(spec.nbytes for spec in results if spec.device.type == "cpu")
    return Work(flops, results[0].dtype.itemsize == 2, moved, flops == 0 and not is_random(node), on_cpu)


def scratch_of_node(node: fx.Node) -> Expr:
    if "scratch" not in node.meta:
        free = node.op != "call_function" or is_view(node) or is_part(node)
        node.meta["scratch"] = (
            0 if free else scratch_of(node.target, _operands(node), tensors(node), is_pointwise(node))
        )
    return node.meta["scratch"]


def scratch_of(target: Any, operands: Sequence[Tensor], returned: Sequence[Tensor], pointwise: bool) -> Expr:
    """Bytes that the kernel holds for itself while it runs. This errs on the high side."""
    name = _torch.operator_name(target)
    inputs, results = [Spec.of(t) for t in operands], [Spec.of(t) for t in returned]
    if not (inputs and results) or name in _WITHOUT_SCRATCH or name.endswith(("_like", "_scatter")):
        return 0
    on_cpu = results[0].device.type == "cpu"
    if pointwise and not (on_cpu and name.startswith("gelu")):  # oneDNN wants contiguous operands
        # CPU kernels first convert their operands to one type.
        common = (
            torch.promote_types(inputs[0].dtype, results[0].dtype)
            if "where" not in name
            else results[0].dtype
        )
        converted = [spec for spec in inputs if on_cpu and spec.dtype != common and "masked" not in name]
        return sum(math.prod(spec.shape) * common.itemsize for spec in converted[name == "where" :])
    if name == "convolution_backward" and on_cpu:
        return sum(spec.nbytes for spec in inputs) + inputs[-1].nbytes
    if "convolution" in name or "rnn" in name:
        # Kernels copy everything into a layout of their own, or ask for a workspace of about that size.
        return sum(spec.nbytes for spec in (*inputs, *results))
    if name in _PRODUCTS:
        copied = sum(spec.nbytes for spec in inputs if len(spec.shape) > 1 and 1 not in spec.stride[-2:])
        widened = on_cpu and results[0].dtype.itemsize == 2
        return copied + (2 * results[0].nbytes if widened else 0)
    if "attention" in name:
        return (1 if on_cpu else 3) * inputs[0].nbytes if "backward" in name else 0
    if name in ("sort", "topk", "cumsum", "index_put", "embedding_dense_backward") and not on_cpu:
        return 3 * inputs[0].nbytes
    return sum(spec.nbytes for spec in inputs if not spec.is_row_major)
