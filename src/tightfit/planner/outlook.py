"""What a picture of a plan shows: memory over the step, and step time against budget.

It holds only the planner's plain data, and works nothing out until it is asked.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tightfit.planner.chain import Schedule
from tightfit.planner.choose import Planner
from tightfit.planner.simulate import Moment, moments_of

_CURVE_BUDGETS = 128


class Usage(NamedTuple):
    """Bytes by kind, from the steadiest to the most fleeting."""

    weights: int
    optimizer_state: int
    other: int
    gradients: int
    activations: int = 0  # kept for a later call
    scratch: int = 0  # the running call's own tensors, and the outputs and tangents around it

    def by_name(self) -> dict[str, int]:
        return {name.replace("_", " "): nbytes for name, nbytes in self._asdict().items()}


class Sample(NamedTuple):
    """What memory holds at one time in the step."""

    phase: str
    start_seconds: float
    usage: Usage


@dataclass(frozen=True)
class Outlook:
    """Works out, on request, a plan's memory over the step and its step time at other budgets."""

    planner: Planner
    schedule: Schedule
    resident: Usage
    gradients: tuple[tuple[int, int, int], ...]  # bytes, held in the backward of a range of calls
    step_bytes: int  # the peak during a sharded optimizer's step, or 0

    def _gradient_bytes(self, call: int) -> int:
        return sum(nbytes for nbytes, start, stop in self.gradients if start <= call < stop)

    def usage_at(self, moment: Moment) -> Usage:
        calls, reached = self.planner.chain.calls, moment.reached
        # Forward leaves room for what backward holds when it arrives, since it may have to run again then.
        while moment.phase == "forward" and reached + 1 < len(calls) and calls[reached + 1].follows:
            reached += 1
        working = moment.base_bytes + moment.own_bytes
        new = max(0, min(self._gradient_bytes(reached), moment.base_bytes, working))
        return self.resident._replace(
            gradients=self.resident.gradients + new,
            activations=moment.held_bytes + min(0, working),
            scratch=max(0, working) - new,
        )

    def timeline(self) -> list[Sample]:
        """Each sample lasts until the next. The optimizer's step has no estimate of time."""
        moments = moments_of(self.planner.chain, self.schedule)
        samples = [Sample(moment.phase, moment.start_ns / 1e9, self.usage_at(moment)) for moment in moments]
        if self.step_bytes:
            added = max(0, self.step_bytes - sum(self.resident))
            new = min(added, self._gradient_bytes(0))
            usage = self.resident._replace(gradients=self.resident.gradients + new, scratch=added - new)
            samples.append(Sample("optimizer", self.planner.outcome(self.schedule).ns / 1e9, usage))
        return samples

    def curve(self) -> list[tuple[int, float]]:
        """Rising peaks in bytes, each with the seconds of the plan that such a budget would get."""
        planner = self.planner
        most = planner.outcome(planner.fastest).peak_bytes
        rooms = np.linspace(planner.floor_bytes, most, _CURVE_BUDGETS).round().astype(int).tolist()
        schedules = {self.schedule, *filter(None, map(planner.within, rooms))}
        points = sorted(
            (max(sum(self.resident) + outcome.peak_bytes, self.step_bytes), outcome.ns / 1e9)
            for outcome in map(planner.outcome, schedules)
        )
        curve = points[:1]
        for point in points[1:]:
            if point[1] < curve[-1][1]:
                curve.append(point)
        return curve
