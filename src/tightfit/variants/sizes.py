"""Size expressions at given values of their symbols."""

from collections.abc import Sequence

from tightfit._torch.symbols import evaluator
from tightfit.capture.ops import Expr


class Sizer:
    """A graph has many nodes but few distinct expressions, so it remembers each."""

    def __init__(self, symbols: Sequence[Expr], sizes: Sequence[int]) -> None:
        self._values = {symbol.name: size for symbol, size in zip(symbols, sizes, strict=True)}
        self._known: dict[Expr, int] = {}

    def __call__(self, expression: Expr) -> int:
        if type(expression) is int:
            return expression
        size = self._known.get(expression)
        if size is None:
            size = self._known[expression] = int(evaluator(expression)(self._values))
        return size
