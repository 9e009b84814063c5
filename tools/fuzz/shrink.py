"""Makes a failing program as small as it can be while it still fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzz.program import Program

_PLAINEST = {"depth": 1, "target": "model", "first_input": "x", "dtype": "float32"}


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    """No one statement, step, budget or option can be taken from the result."""
    tried = set()
    while True:
        for smaller in _smaller(program):
            if smaller not in tried and fails(smaller):
                program = smaller
                break
            tried.add(smaller)
        else:
            return program


def _smaller(program: Program) -> Iterator[Program]:
    """The boldest come first, since each success makes all later tries faster."""
    for name in ("steps", "budgets"):
        if len(getattr(program, name)) > 1:
            yield from (replace(program, **{name: (only,)}) for only in getattr(program, name))
    yield from (replace(program, **{k: v}) for k, v in _PLAINEST.items() if getattr(program, k) != v)
    for name in ("stem", "tail", "block", "options", "steps", "budgets"):
        items = getattr(program, name)
        if len(items) > 1 or name not in ("steps", "budgets"):
            yield from (replace(program, **{name: items[:i] + items[i + 1 :]}) for i in range(len(items)))
