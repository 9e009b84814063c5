"""Picks the schedule for a given room. The search proposes, and the simulator has the last word."""

import itertools
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tightfit.planner.chain import Chain, Offload, Schedule, keep_everything
from tightfit.planner.search import Search
from tightfit.planner.simulate import Outcome, simulate

_WORTH_NESTING = 0.97  # of the floor


class _Candidate(NamedTuple):
    """A schedule that a search has found, with the search's own figures for it."""

    ns: float
    need: int
    offloaded: float
    search: Search
    number: int


class Planner:
    """Answers for one chain. It searches only once a room is too small to keep everything."""

    def __init__(self, chain: Chain, only: Schedule | None = None) -> None:
        """`only` leaves no choice: it is the schedule that the user asked for."""
        self.chain = chain
        self._host_bytes = math.inf if chain.host_bytes is None else chain.host_bytes
        self._outcomes: dict[Schedule, Outcome] = {}
        self._schedules: dict[_Candidate, tuple[Schedule, Outcome]] = {}
        self.unconstrained = keep_everything(chain)
        self.fastest = self.unconstrained if only is None else self._within_host(only)
        self._forced = only is not None
        # The search counts a shared value twice during forward, so its figures can be this much too high.
        self._slack = sum(value.nbytes for call in chain.calls for value in call.outputs if value.shared)

    def outcome(self, schedule: Schedule) -> Outcome:
        if schedule not in self._outcomes:
            self._outcomes[schedule] = simulate(self.chain, schedule)
        return self._outcomes[schedule]

    def within(self, room_bytes: int) -> Schedule | None:
        """The fastest schedule that fits the room and the host, if any does."""
        if self.outcome(self.fastest).peak_bytes <= room_bytes:
            return self.fastest
        found = self._first_within(self._unlimited, room_bytes)
        if found is None or self._played(found)[1].host_bytes > self._host_bytes:
            found = self._first_within(self._limited, room_bytes) or self._first_within(
                self._nested, room_bytes
            )
        return None if found is None else self._played(found)[0]

    def _first_within(self, candidates: list[_Candidate], room_bytes: int) -> _Candidate | None:
        likely = (candidate for candidate in candidates if candidate.need - self._slack <= room_bytes)
        return next(
            (candidate for candidate in likely if self._played(candidate)[1].peak_bytes <= room_bytes), None
        )

    def _least_of(self, candidates: list[_Candidate], floor: int) -> int:
        for candidate in sorted(candidates, key=lambda candidate: candidate.need):
            if candidate.need - self._slack < floor:
                floor = min(floor, self._played(candidate)[1].peak_bytes)
        return floor

    @cached_property
    def _flat_floor_bytes(self) -> int:
        return self._least_of(self._limited, self.outcome(self.fastest).peak_bytes)

    @cached_property
    def floor_bytes(self) -> int:
        return self._least_of(self._nested, self._flat_floor_bytes)

    @cached_property
    def _nested(self) -> list[_Candidate]:
        """The fastest first, of those below the floor of plain spans. None if they gain next to nothing."""
        flat, calls = self._flat_floor_bytes, self.chain.calls
        least = (min(call.backward_base + option.backward_bytes for option in call.options) for call in calls)
        if self._forced or not self.chain.nests or max(least, default=flat) >= _WORTH_NESTING * flat:
            return []
        quotas = [self._host_bytes * (len(calls) - index) / len(calls) for index in range(len(calls))]
        found = [
            each
            for each in _candidates_of(Search(self.chain, quotas, nests=True))
            if each.need - self._slack < flat
        ]
        return found[::-1] if self._least_of(found, flat) < _WORTH_NESTING * flat else []

    @cached_property
    def leanest(self) -> Schedule:
        schedule = self.within(self.floor_bytes)
        assert schedule is not None
        return schedule

    @property
    def is_short_of_host(self) -> bool:
        """Whether more host memory would lower the floor."""
        return any(p.offloaded > self._host_bytes and p.need < self.floor_bytes for p in self._unlimited)

    @cached_property
    def _unlimited(self) -> list[_Candidate]:
        """The fastest first, whatever they offload."""
        return [] if self._forced else _candidates_of(Search(self.chain))[::-1]

    @cached_property
    def _limited(self) -> list[_Candidate]:
        """The fastest first, of those that the host has room for."""
        candidates, count, limit = self._unlimited, len(self.chain.calls), self._host_bytes
        if any(candidate.offloaded > limit for candidate in candidates):
            # The search starts at the last call, so under one quota for all, late calls would use it up.
            # Even shares also hide copies best. But they rule out one tensor that takes most of the host.
            even = [limit * (count - index) / count for index in range(count)]
            searches = (Search(self.chain, quotas) for quotas in (even, [limit] * count))
            candidates = [*candidates, *itertools.chain.from_iterable(map(_candidates_of, searches))]
        return sorted(
            (candidate for candidate in candidates if candidate.offloaded <= limit),
            key=lambda candidate: candidate[:3],
        )

    def _played(self, candidate: _Candidate) -> tuple[Schedule, Outcome]:
        if candidate not in self._schedules:
            schedule = candidate.search.schedule(candidate.number)
            self._schedules[candidate] = schedule, self.outcome(schedule)
            assert self._schedules[candidate][1].host_bytes <= candidate.offloaded
        return self._schedules[candidate]

    def _within_host(self, schedule: Schedule) -> Schedule:
        """The earliest groups stay away longest, so they go first, and those that find no room stay."""
        groups, room = [], self._host_bytes
        for group, nbytes in zip(schedule, self.outcome(schedule).offloaded_bytes, strict=True):
            groups.append(group if nbytes <= room else replace(group, offload=Offload.NONE))
            room -= nbytes if nbytes <= room else 0
        return tuple(groups)


def _candidates_of(search: Search) -> list[_Candidate]:
    figures = zip(search.times, search.needs, search.offloaded, strict=True)
    return [_Candidate(ns, need, moved, search, number) for number, (ns, need, moved) in enumerate(figures)]
