"""Finds the schedules that trade memory for time best.

The method is a dynamic programme over suffixes of the chain, as in Beaumont et al., "Optimal
checkpointing for heterogeneous chains" (2019), with one level of replay. In place of a table over
rounded memory, each suffix has a frontier of exact (bytes needed, time) points. No budget enters the
search, so one search answers every budget, and more budget is never slower.

A frontier that outgrows its allowance is thinned, always keeping both ends. Short chains are
therefore solved exactly, and long ones nearly so. With offload the search is a heuristic, since a
point that loses on both counts might have left more room for a copy in flight.

A limit on the bytes offloaded is met by quotas: each suffix may offload only so much.

Nested spans are a further kind of group. For each range of calls there is just one: the row of spans that
needs the least memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tightfit.planner.chain import HIDDEN_COPY_SHARE, Chain, Group, Offload, Schedule

_POINTS = 384  # on a suffix's frontier
_LONGEST_NEST = 192  # calls
_SPAN_WORK = 1_500_000  # span candidates in a whole search, roughly
_Floats = NDArray[np.float64]  # whole numbers, which float64 holds exactly, and infinities
_Ints = NDArray[np.intp]


@dataclass(frozen=True)
class _Spans:
    """Ways to replay the spans that start at one call. Row r is the span of r + 1 calls."""

    need: _Floats
    ns: _Floats
    option: _Ints  # of the first call
    rest: _Ints  # a column in the row above, among the spans that start at the next call


@dataclass(frozen=True)
class _Frontier:
    """Ways to run a suffix, from the least memory to the least time, with each one's first group."""

    need: _Floats
    ns: _Floats
    head_need: _Floats  # during its first call alone, which is when copies are in flight
    moved: _Floats  # offloaded in all
    length: _Ints  # of the span; 0 for a call that keeps
    choice: _Ints  # the option, or the span's column
    offload: _Ints
    rest: _Ints  # a point on the frontier of what follows the group


@dataclass(frozen=True)
class _Groups:
    """Candidate first groups: one row a stopping place, one column a way to get there."""

    length: _Ints
    need: _Floats
    ns: _Floats
    head_need: _Floats
    kept: _Floats
    movable: _Floats


class Search:
    """Finds the schedules of one chain that trade memory for time best."""

    def __init__(self, chain: Chain, quotas: Sequence[float] | None = None, nests: bool = False) -> None:
        """`quotas`: for each call, the most that the groups from there on may offload together."""
        self._chain = chain
        count = len(chain.calls)
        self._quotas = [np.inf] * count if quotas is None else quotas
        modes = 1 if chain.link_bytes_per_ns is None else len(Offload)
        work = _SPAN_WORK / max(1, modes * count * count / 2)
        self._span_columns = int(np.clip(work**0.4, 3, 64))
        self._span_points = int(np.clip(work / self._span_columns, 4, _POINTS))
        self._backward_base = np.array([call.backward_base for call in chain.calls], float)
        self._first_need = np.array([c.forward_base + c.options[0].forward_bytes for c in chain.calls], float)
        self._first_ns = np.array([call.options[0].forward_ns for call in chain.calls], float)
        self._cover_ns = np.full((2, count + 1), -np.inf)  # what can hide a copy out, and a copy back
        self._incoming = np.zeros(count)  # by last reader: unshared outputs of the calls not yet visited
        for index, call in enumerate(chain.calls):
            if call.follows and call.replayable:
                self._cover_ns[0, index] = min(option.forward_ns for option in call.options)
                self._cover_ns[1, index] = min(option.backward_ns for option in call.options)
            for value in call.outputs:
                self._incoming[value.last_reader] += 0 if value.shared else value.nbytes
        self._crossing = np.zeros(
            (2, count + 1)
        )  # by stop: outputs of the visited calls, unshared and shared
        # By start and stop, for the leanest row of spans: its bytes, its time and its first span's stop.
        self._nests = np.full((3, count + 1, count + 1), np.inf) if nests else None
        self._spans: dict[int, _Spans] = {}
        self._frontiers: dict[int, _Frontier] = {}
        self._samples = np.full((5, count + 1, self._span_points), np.inf)  # what spans see of each frontier
        none, zero = np.full(1, -np.inf), np.zeros(1, np.intp)
        self._store(count, _Frontier(none, np.zeros(1), none, np.zeros(1), zero, zero, zero, zero))
        for index in reversed(range(count)):
            self._visit(index)

    @property
    def needs(self) -> list[int]:
        """Each point's bytes, rising. Shared values can make them too high, never too low."""
        return [int(need) for need in self._frontiers[0].need]

    @property
    def times(self) -> list[float]:
        """Each point's nanoseconds, falling."""
        return self._frontiers[0].ns.tolist()

    @property
    def offloaded(self) -> list[float]:
        return self._frontiers[0].moved.tolist()

    def schedule(self, point: int) -> Schedule:
        groups: list[Group] = []
        start = 0
        while start < len(self._chain.calls):
            frontier = self._frontiers[start]
            length, choice = int(frontier.length[point]), int(frontier.choice[point])
            offload = Offload(int(frontier.offload[point]))
            if not length:
                groups.append(Group(start, (choice,), False, offload))
            elif choice < self._spans[start].ns.shape[1]:
                groups.append(replace(self._span(start, length, choice), offload=offload))
            else:
                inner = tuple(self._nested(start, start + length))
                groups.append(Group(start, sum((each.options for each in inner), ()), True, offload, inner))
            start, point = groups[-1].stop, int(frontier.rest[point])
        return tuple(groups)

    def _span(self, start: int, length: int, choice: int) -> Group:
        options = []
        for offset in range(length):
            spans, row = self._spans[start + offset], length - offset - 1
            options.append(int(spans.option[row, choice]))
            choice = int(spans.rest[row, choice])
        return Group(start, tuple(options), True)

    def _nested(self, start: int, stop: int) -> Iterator[Group]:
        assert self._nests is not None
        while start < stop:
            yield (span := self._span(start, int(self._nests[2, start, stop]) - start, 0))
            start = span.stop

    def _with_nests(self, index: int, spans: _Spans) -> _Spans:
        """Adds a column. A row of spans is one span, and then the leanest row for the remaining calls."""
        assert self._nests is not None
        rows = min(len(spans.ns), _LONGEST_NEST)
        calls, stops = slice(index, index + rows), slice(index + 1, index + 1 + rows)
        leanest = np.array([call.options[0].forward_bytes for call in self._chain.calls[calls]])
        first_pass = np.maximum.accumulate(leanest + self._crossing[:, calls].sum(0))[:, None]
        later = self._crossing[:, stops].sum(0)[:, None] + self._nests[0, stops, stops]
        need = np.maximum(np.maximum(first_pass + self._backward_base[calls], later), spans.need[:rows, :1])
        ns = (spans.ns[:rows, 0] + np.cumsum(self._first_ns[calls]))[:, None] + self._nests[1, stops, stops]
        np.fill_diagonal(need, spans.need[:rows, 0])  # the last span has no first pass
        np.fill_diagonal(ns, spans.ns[:rows, 0])
        best, columns = np.where(need == need.min(0), ns, np.inf).argmin(0), np.arange(rows)
        self._nests[:, index, stops] = need[best, columns], ns[best, columns], index + 1 + best
        added = np.full((2, len(spans.ns), 1), np.inf)
        added[:, :rows, 0] = np.where(best == columns, np.inf, self._nests[:2, index, stops])
        option = np.zeros((len(spans.ns), 1), np.intp)
        option[:rows, 0] = spans.option[best, 0]
        need, ns = np.hstack([spans.need, added[0]]), np.hstack([spans.ns, added[1]])
        return _Spans(need, ns, np.hstack([spans.option, option]), spans.rest)

    def _visit(self, index: int) -> None:
        call = self._chain.calls[index]
        for value in call.outputs:
            self._crossing[int(value.shared), index + 1 : value.last_reader + 1] += value.nbytes
            self._incoming[value.last_reader] -= 0 if value.shared else value.nbytes
        table = [
            (o.forward_ns + o.backward_ns, o.saved_bytes, o.forward_bytes, o.backward_bytes)
            for o in call.options
        ]
        ns, saved, forward, backward = np.array(table, float).T[:, None, :]
        kept = saved + sum(value.nbytes for value in call.outputs)
        backward = backward + call.backward_base
        need = np.maximum(forward + call.forward_base, backward)
        keeps = _Groups(np.zeros(1, np.intp), need, ns, need, kept, saved + self._incoming[index])
        after = self._frontiers[index + 1]
        points = np.arange(len(after.ns))
        suffix = np.stack([after.need, after.ns, after.head_need, after.moved, points])[:, None]
        found = self._extend(index, keeps, suffix, None)
        if call.replayable:
            allowed = 1 if call.same_on_replay else None
            spans = self._spans[index] = self._grow_spans(
                index, *(column[0, :allowed] for column in (ns, kept, forward, backward))
            )
            spans = spans if self._nests is None else self._with_nests(index, spans)
            stops = slice(index + 1, index + 1 + len(spans.ns))
            calls = slice(index, stops.stop - 1)
            first_need = np.maximum.accumulate(self._first_need[calls] + self._crossing[0, calls])
            groups = _Groups(
                np.arange(1, len(spans.ns) + 1),
                np.maximum(spans.need, first_need[:, None]),
                spans.ns + np.cumsum(self._first_ns[calls])[:, None],
                np.maximum(backward[0, spans.option], self._first_need[index]),
                self._crossing[:, stops].sum(0)[:, None],
                np.cumsum(self._incoming[calls])[:, None],
            )
            found = self._extend(index, groups, self._samples[:, stops], found)
        self._store(index, _take(found, _spread(found, _POINTS)))

    def _grow_spans(
        self, index: int, ns: _Floats, kept: _Floats, forward: _Floats, backward: _Floats
    ) -> _Spans:
        """Put each of this call's options in front of the spans that start at the next call."""
        later = self._spans.get(index + 1)
        if later is None or not self._chain.calls[index + 1].follows:
            rest_need, rest_ns = np.full((1, 1), -np.inf), np.zeros((1, 1))
        else:
            alone = np.full((1, later.ns.shape[1]), np.inf)
            alone[0, 0] = 0
            rest_need = np.vstack([np.where(alone, np.inf, -np.inf), later.need])
            rest_ns = np.vstack([alone, later.ns])
        rows, width = rest_ns.shape
        own = np.maximum(forward + self._backward_base[index : index + rows, None], backward)
        need = np.maximum(own[:, :, None], kept[:, None] + rest_need[:, None, :]).reshape(rows, -1)
        total = (ns[:, None] + rest_ns[:, None, :]).reshape(rows, -1)
        row = np.arange(rows)[:, None]
        order = np.lexsort((total, need))
        best = np.minimum.accumulate(total[row, order], axis=1)
        improves = np.hstack([np.ones((rows, 1), bool), best[:, 1:] < best[:, :-1]])
        order = order[row, np.argsort(~improves, axis=1, kind="stable")]
        counts = improves.sum(1, keepdims=True)
        steps = np.linspace(0, 1, min(self._span_columns, counts.max()))
        picks = order[row, np.rint(steps * (counts - 1)).astype(np.intp)]
        return _Spans(need[row, picks], total[row, picks], picks // width, picks % width)

    def _extend(self, index: int, groups: _Groups, suffix: _Floats, rival: _Frontier | None) -> _Frontier:
        """The frontier of `rival` and of each group followed by each point of its row in `suffix`."""
        rest_need, rest_ns, rest_head, rest_moved, rest = suffix
        ways = [(Offload.NONE, groups.ns, groups.kept)]
        if self._chain.link_bytes_per_ns is not None and self._chain.calls[index].replayable:
            copy_ns = np.rint(groups.movable / self._chain.link_bytes_per_ns)
            cover = self._cover_ns[:, index + np.maximum(groups.length, 1), None]
            exposed = np.maximum(copy_ns - cover, np.rint(copy_ns * HIDDEN_COPY_SHARE)).sum(0)
            staying = groups.kept - groups.movable
            ways.append((Offload.OVERLAPPED, groups.ns + exposed, staying))
            ways.append((Offload.BLOCKING, groups.ns + 2 * copy_ns, staying))
        parts = [] if rival is None else [rival]
        for offload, ns, held in ways:
            # A point is worth trying only if it could win with the best of each figure in its row.
            least = np.maximum(held.min(1)[:, None] + rest_need, groups.need.min(1)[:, None])
            row, point = np.nonzero(ns.min(1)[:, None] + rest_ns < _to_beat(rival, least))
            later_need = held[row] + rest_need[row, point, None]
            if offload is Offload.OVERLAPPED:
                later_need = np.maximum(later_need, groups.kept[row] + rest_head[row, point, None])
            need, total = np.maximum(groups.need[row], later_need), ns[row] + rest_ns[row, point, None]
            moved = np.broadcast_to((groups.kept - held)[row] + rest_moved[row, point, None], need.shape)
            pair, column = at = np.nonzero((total < _to_beat(rival, need)) & (moved <= self._quotas[index]))
            row, point = row[pair], point[pair]
            parts.append(
                _Frontier(
                    need[at],
                    total[at],
                    groups.head_need[row, column],
                    moved[at],
                    groups.length[row],
                    column,
                    np.full(len(row), offload.value),
                    rest[row, point].astype(np.intp),
                )
            )
        merged = _Frontier(*(np.concatenate(c) for c in zip(*(vars(p).values() for p in parts), strict=True)))
        order = np.lexsort((merged.ns, merged.need))
        best = np.minimum.accumulate(merged.ns[order])
        return _take(merged, order[np.append(True, best[1:] < best[:-1])])

    def _store(self, index: int, frontier: _Frontier) -> None:
        self._frontiers[index] = frontier
        picks = _spread(frontier, self._span_points)
        columns = (frontier.need, frontier.ns, frontier.head_need, frontier.moved)
        self._samples[:, index, : len(picks)] = (*(column[picks] for column in columns), picks)


def _to_beat(rival: _Frontier | None, need: _Floats) -> _Floats | float:
    """The least time in which `rival` runs within each of `need`."""
    if rival is None:
        return np.inf
    return np.append(np.inf, rival.ns)[np.searchsorted(rival.need, need, side="right")]


def _take(frontier: _Frontier, picks: _Ints) -> _Frontier:
    return _Frontier(*(column[picks] for column in vars(frontier).values()))


def _spread(frontier: _Frontier, count: int) -> _Ints:
    """At most `count` points, evenly spaced along the curve, with both of its ends."""
    if len(frontier.ns) <= count:
        return np.arange(len(frontier.ns))
    need, ns = frontier.need - frontier.need[0], frontier.ns[0] - frontier.ns
    distance = need / need[-1] + ns / ns[-1]
    return np.unique(np.searchsorted(distance, np.linspace(0, distance[-1], count)))
