"""The error for a step that does not fit."""

import torch


class BudgetError(torch.OutOfMemoryError):
    """No plan fits. `budget` and `needed` are bytes. Code that handles running out of memory handles this."""

    def __init__(self, message: str, budget: int, needed: int) -> None:
        super().__init__(message)
        self.budget, self.needed = budget, needed

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.budget, self.needed)
