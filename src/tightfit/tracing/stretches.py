"""Cuts a stretch of uncaptured operators into calls, and works out what each costs."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.planner.chain import Call, Option, Value
from tightfit.tape.activations import Life

NAME = "eager code"
_WORTH_A_CUT = 3  # a part must save this many times the bytes that would pass over the cut
_WEIGHT_COPIES = 3  # while a weight is dequantized
_Bytes = NDArray[np.int64]


class Operator(NamedTuple):
    """What one uncaptured operator took."""

    # Its place in the user's code, and how often the stretch had been there. None if no call may begin here.
    anchor: Hashable
    base_bytes: int  # what the step could not drop after it
    scratch_bytes: int
    backward_bytes: int = 0  # what its backward adds to its tangent
    ns: int = 0


@dataclass
class Stretch:
    """The operators between two programs."""

    start: int  # the position of the first
    operators: list[Operator] = field(default_factory=list)
    cuts: list[int] | None = None  # where its later calls began, if it followed a plan to the end

    @property
    def stop(self) -> int:
        return self.start + len(self.operators)

    @property
    def peak_bytes(self) -> int:
        return max((each.base_bytes + each.scratch_bytes for each in self.operators), default=0)

    @property
    def backward_bytes(self) -> int:
        return max((each.backward_bytes for each in self.operators), default=0)


def profile(spans: Iterable[tuple[int, int, int]], start: int, stop: int) -> _Bytes:
    """At each position from `start` up to `stop`, the sum of the amounts whose ranges hold it."""
    changes = np.zeros(stop - start + 1, np.int64)
    if len(table := np.array(list(spans), np.int64).reshape(-1, 3)):
        first, last = (np.clip(table[:, column], start, stop) - start for column in (1, 2))
        amounts = np.where(first < last, table[:, 0], 0)
        np.add.at(changes, first, amounts)
        np.subtract.at(changes, last, amounts)
    return np.cumsum(changes[:-1])


def cuts_of(stretch: Stretch, lives: Sequence[Life], most: int) -> list[int]:
    """At most that many positions, where little passes from one side to the other. `lives` are alive."""
    start, stop = stretch.start, stretch.stop
    lives = [life for life in lives if life.born < stop and life.last_use >= start and not life.is_weight]
    passing = profile(((life.nbytes, life.born + 1, life.last_use + 1) for life in lives), start, stop)
    saved = [life for life in lives if life.first_saver is not None and life.born >= start]
    before = profile(((life.nbytes, life.born + 1, stop + 1) for life in saved), start, stop + 1)
    # What was written to after it was saved must be made in the call that saved it.
    barred = profile(((1, (life.first_saver or 0) + 1, life.born + 1) for life in saved), start, stop) > 0
    barred |= [each.anchor is None for each in stretch.operators]
    nbytes, born, last = (
        np.array([(e.nbytes, e.born - start, e.last_use - start) for e in lives]).reshape(-1, 3).T
    )
    found: list[int] = []
    waiting = [(-before[-1], 0, stop - start)]
    while waiting and len(found) < most:
        _, first, end = heapq.heappop(waiting)
        inside = np.arange(first + 1, end)
        price = passing[inside] - nbytes[(born < first) & (last >= end - 1)].sum()
        smaller = np.minimum(before[inside] - before[first], before[end] - before[inside])
        worth = (smaller >= np.maximum(price, 1)) & (before[end] - before[first] > _WORTH_A_CUT * price)
        if (usable := worth & ~barred[inside]).any():
            cheap = usable & (price <= 1.05 * price[usable].min())
            cut = int(inside[np.argmax(np.where(cheap, smaller, -1))])
            found.append(start + cut)
            for part in ((first, cut), (cut, end)):
                heapq.heappush(waiting, (before[part[0]] - before[part[1]], *part))
    return sorted(found)


class Costs(NamedTuple):
    """What all calls of a step's stretches are costed from."""

    droppable: Collection[Life]  # that backward may need, and that dropping would free
    alive: Collection[Life]
    gradient_bytes: _Bytes  # that wait at each position, in backward
    counted_bytes: _Bytes  # at each position, what the user's code holds and the planner counts as a value
    spent_bytes: Mapping[int, int]  # by call: the inputs that its backward begins by dropping
    call_at: Callable[[int], int]
    replayable: bool


def call_of(operators: Sequence[Operator], start: int, lives: Sequence[Life], costs: Costs) -> Call:
    """`lives` are those that began among these operators."""
    stop, index = start + len(operators), costs.call_at(start)
    values, reachable, made, saved, saved_bytes = [], [], [], [], 0
    for life in lives:
        released = stop if life.released is None else life.released
        stays = (
            life in costs.alive
            and not life.is_weight
            and (life.first_saver is not None or life.last_use >= stop)
        )
        reachable.append(
            (life.nbytes, life.born, stop if life in costs.alive and not life.droppable else released)
        )
        made.append((life.nbytes, life.born, stop if stays else max(released, life.last_use + 1)))
        if life.is_weight and life.first_saver is not None:
            saved.append((_WEIGHT_COPIES * life.nbytes, life.first_saver, life.first_saver + 1))
        elif stays and life in costs.droppable:
            if life.last_use >= stop or life.released is None:
                values.append(
                    Value(life.nbytes, max(index, costs.call_at(life.last_use)), life.released is None)
                )
            else:
                saved_bytes += life.nbytes
            saved += [] if life.first_saver is None else [(life.nbytes, life.first_saver, stop)]
    base, scratch, backward, ns = np.array([each[1:5] for each in operators], np.int64).T
    gradients = costs.gradient_bytes[start:stop]
    forward_bytes = profile(made, start, stop) + scratch
    backward_bytes = (profile(saved, start, stop) + gradients + backward).max() - gradients.max()
    times = int(ns.sum()), 2 * int(ns[backward > 0].sum())
    option = Option(
        "eager",
        *times,
        saved_bytes,
        int(forward_bytes.max()),
        int(backward_bytes) - costs.spent_bytes.get(index, 0),
    )
    forward_base = max(
        0, int((base - profile(reachable, start, stop) - costs.counted_bytes[start:stop]).max())
    )
    return Call(NAME, (option,), tuple(values), forward_base, 0, costs.replayable, costs.replayable)
