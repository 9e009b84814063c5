"""A plan as the user sees it."""

import itertools
import json
import re
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path

from tightfit.device.sizes import format_size
from tightfit.planner.outlook import Outlook
from tightfit.report import page
from tightfit.report.content import Charts, MemorySample

_MOST_ROWS = 20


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
    _outlook: Outlook = field(repr=False, compare=False)
    _notes: tuple[str, ...] = field(repr=False, default=())  # why something is not recomputed or tiled

    def to_json(self) -> str:
        data = {name.lstrip("_"): value for name, value in vars(self).items() if name != "_outlook"}
        return json.dumps(data, indent=2, default=asdict)

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw memory over the step, and step time against budget.

        The suffix chooses between one self-contained page (`.html`) and a picture (`.svg`, `.png`, `.pdf`).
        """
        page.write(self, Path(path))

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def _charts(self) -> Charts:
        timeline = [
            MemorySample(phase, start_seconds, usage.by_name())
            for phase, start_seconds, usage in self._outlook.timeline()
        ]
        return Charts(self.budget, self.peak, self.seconds, timeline, self._outlook.curve())

    @property
    def _slowdown(self) -> float:
        return self.seconds / self._unconstrained_seconds if self._unconstrained_seconds else 1

    def _summary(self) -> list[str]:
        return [
            f"peak {format_size(self.peak)} in a budget of {format_size(self.budget)} "
            f"(floor {format_size(self.floor)}, unconstrained {format_size(self.unconstrained)})",
            f"at the peak: {listed(self._at_peak)}",
            f"about {self.seconds:.3g} s a step, {self._slowdown:.2f} times the unconstrained step",
        ]

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """Neighbours that act alike share a row. If that leaves many, like layers do, wherever they are."""
        runs = [list(alike) for _, alike in itertools.groupby(self.segments, lambda s: (s.action, s.span))]
        names = [run[0].name if len(run) == 1 else f"{run[0].name} .. {run[-1].name}" for run in runs]
        if len(runs) > _MOST_ROWS:
            kinds: dict[tuple[str, str], list[PlannedSegment]] = {}
            for segment in self.segments:
                pattern = re.sub(r"\b\d+\b", "*", segment.name)
                kinds.setdefault((pattern, segment.action), []).append(segment)
            order = list(dict.fromkeys(pattern for pattern, _ in kinds))
            keys = sorted(kinds, key=lambda key: order.index(key[0]))
            runs = [kinds[key] for key in keys]
            names = [kinds[key][0].name if len(kinds[key]) == 1 else key[0] for key in keys]
        rows = [("segments", "action", "held", "offloaded")]
        for name, run in zip(names, runs, strict=True):
            held, moved = sum(s.held_bytes for s in run), sum(s.offloaded_bytes for s in run)
            counted = name if len(run) == 1 else f"{name} ({len(run)})"
            rows.append((counted, run[0].action, format_size(held), format_size(moved) if moved else "-"))
        return rows

    def _table(self) -> list[str]:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c:>{widths[2]}}  {d:>{widths[3]}}" for a, b, c, d in rows
        ]

    def __str__(self) -> str:
        return "\n".join([*self._summary(), "", *self._table(), *(f"\nnote: {note}" for note in self._notes)])


def listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in parts.items() if nbytes > 0)
