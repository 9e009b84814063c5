"""Runs captured operations one by one, in eager PyTorch."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tightfit import _torch
from tightfit._torch.symbols import evaluate
from tightfit.capture.modes import Mode, changing_modes
from tightfit.capture.ops import Expr, Instruction, Op, Ref, Scalar, call, substituted


@dataclass
class Interpreter:
    """Holds the results of a graph's or a segment's operations, and computes further ones from them."""

    values: dict[Any, Any]  # by Op or by Ref
    numbers: Mapping[Expr, Any]
    mode: Mode  # that is in force around it

    def filled(self, structure: Any) -> Any:
        def value(item: Any) -> Any:
            if isinstance(item, Scalar):
                return evaluate(item.expression, self.numbers)
            return self.values[item] if isinstance(item, (Op, Ref)) else item

        return substituted(structure, value)

    def result_of(self, op: Op | Instruction) -> Any:
        with contextlib.ExitStack() as stack:
            if op.mode != self.mode:
                stack.enter_context(changing_modes())
                op.mode.set()
            return call(_guarded(op.target), *self.filled((op.args, op.kwargs)))

    def forget(self, ops: Iterable[Op]) -> None:
        for op in ops:
            del self.values[op]


def _refuse_create_graph(_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fit: create_graph=True must run an autograd.Function's own backward, but it was captured; "
            "call that code from a function under torch.compiler.disable"
        )


def _guarded(target: Any) -> Any:
    """Dynamo traces a custom function's backward without a graph, so its second derivative would be wrong."""
    if not _torch.is_custom_function(target):
        return target

    def once_differentiable(*args: Any, **kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        for node in _torch.nodes_made(result, args):
            node.register_prehook(_refuse_create_graph)
        return result

    return once_differentiable


def guard_custom_functions(module: fx.GraphModule) -> None:
    """For a graph that may run as it is."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in [node for node in each.graph.nodes if _torch.is_custom_function(node.target)]:
                node.target = _guarded(node.target)
                each.recompile()
