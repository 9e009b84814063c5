"""Size expressions at given values of their symbols."""

from collections.abc import Sequence

from tightfit import _torch
from tightfit.capture.ops import Expr


class Sizer:
    """A graph has many nodes but few distinct expressions, so it remembers each."""

    def __init__(self, symbols: Sequence[Expr], sizes: Sequence[int]) -> None:
        self._values = dict(zip(symbols, sizes, strict=True))
        self._known: dict[Expr, int] = {}

    def __call__(self, expression: Expr) -> int:
        if type(expression) is int:
            return expression
        if expression not in self._known:
            self._known[expression] = int(_torch.evaluate(expression, self._values))
        return self._known[expression]
