"""Runs operations of a captured graph one by one, in eager PyTorch."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tightfit import _torch
from tightfit._torch.symbols import evaluate
from tightfit.capture.modes import changing_modes
from tightfit.capture.ops import Expr, Graph, Op, Scalar, call, substituted
from tightfit.capture.programs import Program


def last_reads(steps: Sequence[Program | Op], kept: Sequence[Op]) -> list[list[Op]]:
    last = {
        op: index
        for index, step in enumerate(steps)
        for op in (step.inputs if isinstance(step, Program) else (step, *step.reads))
    }
    found: list[list[Op]] = [[] for _ in steps]
    for op in last.keys() - set(kept):
        found[last[op]].append(op)
    return found


def filled(structure: Any, values: dict[Op, Any], sizes: dict[Expr, int]) -> Any:
    def value(item: Any) -> Any:
        if isinstance(item, Scalar):
            return evaluate(item.expression, sizes)
        return values[item] if isinstance(item, Op) else item

    return substituted(structure, value)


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


def run_eagerly(graph: Graph, op: Op, values: dict[Op, Any], sizes: dict[Expr, int], dead: list[Op]) -> None:
    with contextlib.ExitStack() as stack:
        if op.mode != graph.first_mode:
            stack.enter_context(changing_modes())
            op.mode.set()
        values[op] = call(_guarded(op.target), *filled((op.args, op.kwargs), values, sizes))
    for each in dead:
        del values[each]
