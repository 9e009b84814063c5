"""Python numbers that change from call to call and are no sizes, such as a temperature or a step count.

Arithmetic takes them as tensors of one element, so the same segments and the same plan serve every value.
torch passes a number to its kernels as such a tensor too. Any other operation on a float runs eagerly.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tightfit._torch.symbols import evaluate
from tightfit.capture.ops import Expr, Graph, Op, Scalar, Spec, call, found_in, substituted
from tightfit.device.backends import HOST

_ARITHMETIC = re.compile(r"i?(add|sub|mul|truediv|div|pow)_?|multiply|divide|subtract|true_divide|[gl][te]")
_EAGER = "it takes a Python float that changes"


def _symbols_in(expressions: Iterable[Expr]) -> set[Expr]:
    return {symbol for each in expressions for symbol in getattr(each, "free_symbols", ())}


def _taken_by(op: Op) -> set[Expr]:
    return _symbols_in(scalar.expression for scalar in found_in((op.args, op.kwargs), Scalar))


def as_tensors(graph: Graph) -> Graph:
    """`graph.variables` holds the floats so far. Whole numbers that no segment needs are moved there."""
    specs = [op.spec for op in (*graph.inputs, *graph.ops) if op.spec is not None]
    sizes = _symbols_in(size for spec in specs for size in (*spec.shape, *spec.stride))
    numbers: dict[tuple[Expr, torch.dtype], Op] = {}
    for op in graph.ops:
        taken = _taken_by(op)
        if taken <= sizes or op.foreign:
            continue
        if _is_arithmetic(op):
            _take_tensor(op, numbers)
        elif not taken.isdisjoint(graph.variables):
            op.foreign = _EAGER
    sizes.update(*(_taken_by(op) for op in graph.ops if not op.foreign))
    return replace(
        graph,
        symbols={symbol: position for symbol, position in graph.symbols.items() if symbol in sizes},
        variables=graph.variables | {s: position for s, position in graph.symbols.items() if s not in sizes},
        numbers={op: expression for (expression, _), op in numbers.items()},
    )


def _is_arithmetic(op: Op) -> bool:
    """Between one floating-point tensor and one number."""
    if not _ARITHMETIC.fullmatch(op.name) or op.kwargs or len(op.args) != 2 or len(op.reads) != 1:
        return False
    (number,), spec = found_in(op.args, Scalar), op.reads[0].spec
    if op.args[0] is number and op.name not in ("add", "sub", "mul", "truediv"):
        return False
    return spec is not None and spec.dtype.is_floating_point and not number.expression.is_Boolean


def _take_tensor(op: Op, numbers: dict[tuple[Expr, torch.dtype], Op]) -> None:
    (number,), spec = found_in(op.args, Scalar), op.reads[0].spec
    assert spec is not None
    # Beside another tensor without dimensions, double precision would become the result's.
    dtype = torch.float64 if spec.shape else torch.promote_types(spec.dtype, torch.float32)
    if (number.expression, dtype) not in numbers:
        storage = frozenset({-1 - len(numbers)})
        numbers[number.expression, dtype] = Op(
            None, op.mode, spec=Spec((), (), dtype, HOST, False), storages=storage
        )
    op.args = substituted(op.args, lambda item: numbers[number.expression, dtype] if item is number else item)
    if not spec.shape and dtype != spec.dtype and op.spec is not None and op.spec.dtype == spec.dtype:
        op.target, op.args = _rounded, (op.target, spec.dtype, *op.args)


def _rounded(target: Any, dtype: torch.dtype, *args: Tensor) -> Tensor:
    return call(target, args, {}).to(dtype)


def read(graph: Graph, arguments: Sequence[Any]) -> dict[Expr, Any]:
    given = ((symbol, arguments[position]) for symbol, position in graph.variables.items())
    return {symbol: value.item() if isinstance(value, Tensor) else value for symbol, value in given}


def tensors(graph: Graph, values: Mapping[Expr, Any]) -> dict[Op, Tensor]:
    return {
        op: torch.scalar_tensor(evaluate(expression, values), dtype=op.spec.dtype, device=HOST)
        for op, expression in graph.numbers.items()
        if op.spec is not None
    }
