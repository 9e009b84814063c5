"""Checks a schedule by playing it moment by moment. It shares no arithmetic with the search.

Every peak that tightfit reports or compares with a budget comes from here.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tightfit.planner.chain import HIDDEN_COPY_SHARE, Chain, Group, Offload, Schedule

_SAVED = -1  # stands for a call's saved tensors, where other items name one of its outputs
_Item = tuple[int, int]


Phase = Literal["forward", "replay", "backward"]


class Moment(NamedTuple):
    """One pass of one call, at its fullest."""

    call: int
    phase: Phase
    start_ns: int
    held_bytes: int  # by the other calls
    base_bytes: int  # that no choice changes
    own_bytes: int
    reached: int  # the call that backward has come to, whose base applies; in forward, `call`

    @property
    def nbytes(self) -> int:
        return self.held_bytes + self.base_bytes + self.own_bytes


@dataclass(frozen=True)
class Outcome:
    """The peak memory and the time of a schedule, as the simulator found them."""

    peak_bytes: int
    ns: int
    peak: Moment
    offloaded_bytes: tuple[int, ...]  # for each group

    @property
    def host_bytes(self) -> int:
        """All of it is away when forward ends."""
        return sum(self.offloaded_bytes)


def simulate(chain: Chain, schedule: Schedule) -> Outcome:
    """Raises ValueError if the schedule breaks a rule of the chain."""
    player = _play(chain, schedule)
    peak = max(player.moments, key=lambda moment: moment.nbytes, default=Moment(0, "forward", 0, 0, 0, 0, 0))
    moved = tuple(sum(player.moved.get(group.stop, {}).values()) for group in schedule)
    return Outcome(max(0, peak.nbytes), player.ns, peak, moved)


def moments_of(chain: Chain, schedule: Schedule) -> list[Moment]:
    return _play(chain, schedule).moments


def _play(chain: Chain, schedule: Schedule) -> "_Player":
    _check(chain, schedule, range(len(chain.calls)))
    player = _Player(chain)
    for group in schedule:
        player.forward(group)
    player.begin_backward()
    for group in reversed(schedule):
        player.backward(group)
    return player


def _check(chain: Chain, schedule: Schedule, covered: range) -> None:
    if [index for group in schedule for index in range(group.start, group.stop)] != [*covered]:
        raise ValueError("the groups must cover each call once, in order")
    for group in schedule:
        calls = chain.calls[group.start : group.stop]
        if group.inner:
            _check(chain, group.inner, range(group.start, group.stop))
            options = tuple(option for inner in group.inner for option in inner.options)
            offloads = any(inner.offload is not Offload.NONE for inner in group.inner)
            if not (chain.nests and group.span) or options != group.options or offloads:
                raise ValueError(f"{group} cannot hold these groups")
        if group.span:
            if not all(call.replayable for call in calls) or not all(call.follows for call in calls[1:]):
                raise ValueError(f"{group} replays a call that cannot be replayed there")
            if any(call.same_on_replay and option for call, option in zip(calls, group.options, strict=True)):
                raise ValueError(f"{group} replays a call with another variant than its first pass ran")
        elif len(calls) != 1:
            raise ValueError(f"{group} has several calls but is not a span")
        if group.offload is not Offload.NONE and (chain.link_bytes_per_ns is None or not calls[0].replayable):
            raise ValueError(f"{group} cannot be offloaded")
        if group.offload is Offload.OVERLAPPED:
            after = chain.calls[group.stop : group.stop + 1]
            if not (after and after[0].follows and after[0].replayable):
                raise ValueError(f"{group} has no call to overlap its copies with")


class _Player:
    """Plays a schedule one call at a time, counting the bytes that are held and the time that passes."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.held: dict[_Item, int] = {}
        self.held_bytes = 0
        self.shared: dict[_Item, int] = {}  # in the base during forward, and ours afterwards
        self.last_read_by: dict[int, list[_Item]] = {}
        self.moved: dict[int, dict[_Item, int]] = {}  # by the stop of the group that moved them
        self.overlapped: set[int] = set()
        self.moments: list[Moment] = []
        self.ns = 0

    def hold(self, item: _Item, nbytes: int) -> None:
        self.held_bytes += nbytes - self.held.get(item, 0)
        self.held[item] = nbytes

    def drop(self, item: _Item) -> None:
        self.shared.pop(item, None)
        self.held_bytes -= self.held.pop(item, 0)

    def moment(self, index: int, phase: Phase, own_bytes: int, reached: int) -> None:
        call = self.chain.calls[reached]
        base = call.forward_base if phase == "forward" else call.backward_base
        self.moments.append(Moment(index, phase, self.ns, self.held_bytes, base, own_bytes, reached))

    def forward(self, group: Group) -> None:
        incoming = []
        for index, choice in enumerate(group.options, group.start):
            call = self.chain.calls[index]
            option = call.options[0 if group.span else choice]
            self.moment(index, "forward", option.forward_bytes, index)
            self.ns += option.forward_ns
            if index in self.overlapped:
                for item in self.moved[index]:
                    self.drop(item)
            if not group.span:
                self.hold((index, _SAVED), option.saved_bytes)
            for position, value in enumerate(call.outputs):
                self.last_read_by.setdefault(value.last_reader, []).append((index, position))
                if value.shared:
                    self.shared[index, position] = value.nbytes
                else:
                    self.hold((index, position), value.nbytes)
            for item in self.last_read_by.get(index, ()):
                if item[0] < group.start:
                    incoming.append(item)
                elif group.span:
                    self.drop(item)
        if group.offload is not Offload.NONE:
            self.copy_out(group, [*incoming, (group.start, _SAVED)])

    def copy_out(self, group: Group, items: list[_Item]) -> None:
        moved = self.moved[group.stop] = {item: self.held[item] for item in items if item in self.held}
        copy_ns = self.chain.copy_ns(sum(moved.values()))
        if group.offload is Offload.BLOCKING:
            self.ns += 2 * copy_ns
            for item in moved:
                self.drop(item)
        else:
            self.overlapped.add(group.stop)
            cover = self.chain.calls[group.stop].options
            for cover_ns in (min(o.forward_ns for o in cover), min(o.backward_ns for o in cover)):
                self.ns += max(copy_ns - cover_ns, round(copy_ns * HIDDEN_COPY_SHARE))

    def begin_backward(self) -> None:
        for item, nbytes in self.shared.items():
            self.hold(item, nbytes)

    def fetch(self, stop: int) -> None:
        for item, nbytes in self.moved.get(stop, {}).items():
            self.hold(item, nbytes)

    def release(self, index: int) -> None:
        for position in range(_SAVED, len(self.chain.calls[index].outputs)):
            self.drop((index, position))

    def replay(self, group: Group, saves: bool, reached: int) -> None:
        for index, choice in enumerate(group.options, group.start):
            call = self.chain.calls[index]
            option = call.options[choice if saves else 0]
            self.moment(index, "replay", option.forward_bytes, reached)
            self.ns += option.forward_ns
            self.hold((index, _SAVED), option.saved_bytes if saves else 0)
            for position, value in enumerate(call.outputs):
                self.hold((index, position), value.nbytes)
            for item in () if saves else self.last_read_by.get(index, ()):
                if item[0] >= group.start:
                    self.drop(item)

    def backward(self, group: Group) -> None:
        calls = self.chain.calls
        members = [(index, calls[index].options[i]) for index, i in enumerate(group.options, group.start)]
        self.fetch(group.stop)
        for index, _ in members if group.span else ():
            self.release(index)
        if group.inner:
            for inner in group.inner[: -1 if group.inner[-1].span else None]:
                self.replay(inner, not inner.span, group.stop - 1)
            for inner in reversed(group.inner):
                self.backward(inner)
            return
        if group.span:
            self.replay(group, True, group.stop - 1)
        for index, option in reversed(members):
            self.release(index)
            if index in self.overlapped:
                self.fetch(index)
            self.moment(index, "backward", option.backward_bytes, index)
            self.ns += option.backward_ns
