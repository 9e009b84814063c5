"""The user's budget, and the error for a step that does not fit it."""

from dataclasses import dataclass

import torch

from tightfit.device.sizes import parse_size


@dataclass(frozen=True)
class Budget:
    """A budget as the user gave it. With none of these set, it is what the device has free."""

    nbytes: int | None = None
    share: float | None = None
    least: bool = False

    @staticmethod
    def parse(budget: object, argument: str = "budget") -> "Budget":
        text = budget.strip().lower() if isinstance(budget, str) else None
        if budget is None or (text == "min" and argument == "budget"):
            return Budget(least=text == "min")
        if text is None or not text.endswith("%"):
            return Budget(nbytes=parse_size(budget, f"fit: {argument}"))
        number = text[:-1].strip()
        if not number.replace(".", "", 1).isdecimal() or not 0 < float(number) <= 100:
            raise ValueError(
                f'fit: {argument}={budget!r} must be above 0% and at most 100% of the memory, as in "80%"'
            )
        return Budget(share=float(number) / 100)

    @property
    def given(self) -> bool:
        return self != Budget()


class BudgetError(torch.OutOfMemoryError):
    """No plan fits. `budget` and `needed` are bytes. Code that handles running out of memory handles this."""

    __module__ = "tightfit"  # as tracebacks name it

    def __init__(self, message: str, budget: int, needed: int) -> None:
        super().__init__(message)
        self.budget, self.needed = budget, needed

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.budget, self.needed)
