"""Picks the schedule for a given room. The search proposes, and the simulator has the last word."""

from functools import cached_property

from tightfit.planner.chain import Chain, Schedule, keep_everything
from tightfit.planner.search import Search
from tightfit.planner.simulate import Outcome, simulate


class Planner:
    """Answers for one chain. It searches only once a room is too small to keep everything."""

    def __init__(self, chain: Chain, only: Schedule | None = None) -> None:
        """`only` leaves no choice: it is the schedule that the user asked for."""
        self.chain = chain
        self.unconstrained = keep_everything(chain)
        self.fastest = self.unconstrained if only is None else only
        self._forced = only is not None
        self._outcomes: dict[Schedule, Outcome] = {}
        self._points: dict[int, tuple[Schedule, int]] = {}
        # The search counts a shared value twice during forward, so its figures can be this much too high.
        self._slack = sum(value.nbytes for call in chain.calls for value in call.outputs if value.shared)

    def outcome(self, schedule: Schedule) -> Outcome:
        if schedule not in self._outcomes:
            self._outcomes[schedule] = simulate(self.chain, schedule)
        return self._outcomes[schedule]

    def within(self, room_bytes: int) -> Schedule | None:
        """The fastest schedule that fits, if any does."""
        if self.outcome(self.fastest).peak_bytes <= room_bytes:
            return self.fastest
        for point in reversed(range(len(self._needs))):
            if self._needs[point] - self._slack <= room_bytes and self._point(point)[1] <= room_bytes:
                return self._point(point)[0]
        return None

    @cached_property
    def floor_bytes(self) -> int:
        floor = self.outcome(self.fastest).peak_bytes
        for point, need in enumerate(self._needs):
            if need - self._slack < floor:
                floor = min(floor, self._point(point)[1])
        return floor

    @cached_property
    def leanest(self) -> Schedule:
        schedule = self.within(self.floor_bytes)
        assert schedule is not None
        return schedule

    @cached_property
    def _search(self) -> Search:
        return Search(self.chain)

    @cached_property
    def _needs(self) -> list[int]:
        return [] if self._forced else self._search.needs

    def _point(self, point: int) -> tuple[Schedule, int]:
        if point not in self._points:
            schedule = self._search.schedule(point)
            self._points[point] = (schedule, self.outcome(schedule).peak_bytes)
        return self._points[point]
