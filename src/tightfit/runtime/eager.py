"""Runs operations of a captured graph one by one, in eager PyTorch."""

import contextlib
from collections.abc import Sequence
from typing import Any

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


def run_eagerly(graph: Graph, op: Op, values: dict[Op, Any], sizes: dict[Expr, int], dead: list[Op]) -> None:
    with contextlib.ExitStack() as stack:
        if op.mode != graph.first_mode:
            stack.enter_context(changing_modes())
            op.mode.set()
        values[op] = call(op.target, *filled((op.args, op.kwargs), values, sizes))
    for each in dead:
        del values[each]
