"""A plan as the user sees it."""

import itertools
import json
from dataclasses import asdict, dataclass, field

from tightfit.device.sizes import format_size


@dataclass(frozen=True)
class PlannedSegment:
    """One segment call, or one stretch of eager code."""

    name: str
    variant: str
    span: int | None  # calls with the same number are replayed together; None: not replayed
    held_bytes: int  # on the device, from its forward to its backward
    offloaded_bytes: int
    seconds: float

    @property
    def action(self) -> str:
        action = self.variant if self.span is None else f"replay, then {self.variant}"
        return f"{action}; offload" if self.offloaded_bytes else action


@dataclass(frozen=True)
class Plan:
    """What a step keeps, recomputes and offloads. Sizes are bytes, and times are estimates."""

    budget: int
    peak: int
    floor: int
    unconstrained: int
    seconds: float
    segments: tuple[PlannedSegment, ...] = field(repr=False)
    _unconstrained_seconds: float = field(repr=False)
    _at_peak: dict[str, int] = field(repr=False)

    def to_json(self) -> str:
        return json.dumps({name.lstrip("_"): value for name, value in asdict(self).items()}, indent=2)

    def __str__(self) -> str:
        rows = [("segments", "action", "held", "offloaded")]
        for (action, _), alike in itertools.groupby(self.segments, lambda s: (s.action, s.span)):
            run = list(alike)
            names = run[0].name if len(run) == 1 else f"{run[0].name} .. {run[-1].name} ({len(run)})"
            held, offloaded = sum(s.held_bytes for s in run), sum(s.offloaded_bytes for s in run)
            rows.append((names, action, format_size(held), format_size(offloaded) if offloaded else "-"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c:>{widths[2]}}  {d:>{widths[3]}}" for a, b, c, d in rows
        ]
        slowdown = self.seconds / self._unconstrained_seconds if self._unconstrained_seconds else 1
        return "\n".join(
            [
                f"peak {format_size(self.peak)} in a budget of {format_size(self.budget)} "
                f"(floor {format_size(self.floor)}, unconstrained {format_size(self.unconstrained)})",
                f"at the peak: {listed(self._at_peak)}",
                f"about {self.seconds:.3g} s a step, {slowdown:.2f} times the unconstrained step",
                "",
                *table,
            ]
        )


def listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in parts.items() if nbytes > 0)


class BudgetError(RuntimeError):
    """No plan fits. `budget` and `needed` are bytes."""

    def __init__(self, message: str, budget: int, needed: int) -> None:
        super().__init__(message)
        self.budget, self.needed = budget, needed

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.budget, self.needed)
