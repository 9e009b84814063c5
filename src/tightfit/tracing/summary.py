"""Sums up what a tracer has seen as a trace, in which positions have become calls."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tightfit import _torch
from tightfit.executor.run import ProgramRun
from tightfit.memory.snapshot import TO_THE_END, Leaf, Lifetime
from tightfit.planner.chain import Value, call_at
from tightfit.tape.activations import Life
from tightfit.tracing.stretches import NAME, Costs, Stretch, call_of, cuts_of, profile
from tightfit.tracing.trace import CALLERS_LOSS, EagerStretch, Entry, ProgramCall, TapedStretch, Trace
from tightfit.tracing.tracer import StepTracer

_MOST_CUTS = 200  # in all of a step's uncaptured code, since planning takes the square of the calls


class Holders(NamedTuple):
    """Which of a forward's storages others hold, so that dropping them would free nothing."""

    caller: set[int]
    eager_code: set[int]  # where no hook reaches, as in the context of an `autograd.Function`


def holders_of(tracer: StepTracer, runs: Iterable[ProgramRun], caller_holds: bool = True) -> Holders:
    ours = Counter(map(_torch.storage_id, {id(t): t for run in runs for t in run.held_in_common()}.values()))
    ours.update(
        _torch.storage_id(cell.tensor) for cell in tracer.tape.roots.cells() if cell.tensor is not None
    )
    ours.update(tracer.tape.own_tensors())
    found = Holders(set(), set())
    for key, block in list(tracer.account.blocks.items()):
        if (storage := block.storage()) is not None and _torch.tensors_using(storage) > ours[key]:
            if caller_holds and (key in tracer.returned_storages or not block.maybe_saved):
                found.caller.add(key)
            elif block.maybe_saved and key not in tracer.returned_storages:
                found.eager_code.add(key)
    return found


def summed_up(
    tracer: StepTracer, runs: Sequence[ProgramRun], caller_holds: bool = True, retained: bool = False
) -> Trace:
    """Without `caller_holds`, it is the best case: the caller keeps nothing that was returned."""
    return _Summary(tracer, holders_of(tracer, runs, caller_holds), retained).trace(runs)


class _Summary:
    """One pass over a tracer's notes."""

    def __init__(self, tracer: StepTracer, holders: Holders, retained: bool) -> None:
        self._tracer, self._holders, self._retained = tracer, holders, retained
        self._lives = sorted(tracer.tape.holding.lives, key=lambda life: life.born)
        self._births = [life.born for life in self._lives]
        self._keys: dict[Life, int | None] = {}  # those that are alive, with the storages of those at hand
        for life in self._lives:
            if (activation := life.activation()) is not None:
                storage = activation.present()
                self._keys[life] = None if storage is None else _torch.id_of_storage(storage)
        held = holders.caller | holders.eager_code
        self._droppable = {life for life, key in self._keys.items() if life.droppable and key not in held}
        self._cuts = {
            id(entry): self._cuts_in(entry) for entry in tracer.entries if isinstance(entry, Stretch)
        }
        self._starts: list[int] = []
        for entry, start in zip(tracer.entries, tracer.starts, strict=True):
            is_program = isinstance(entry, ProgramCall)
            self._starts += range(start, start + entry.length) if is_program else [start]  # type: ignore[union-attr]
            self._starts += self._cuts.get(id(entry)) or ()

    def _born_in(self, start: int, stop: int) -> list[Life]:
        return self._lives[bisect.bisect_left(self._births, start) : bisect.bisect_left(self._births, stop)]

    def _cuts_in(self, stretch: Stretch) -> list[int] | None:
        """None if nothing of it lasts, so that the planner has no choice."""
        if not stretch.backward_bytes and not any(
            life in self._keys for life in self._born_in(stretch.start, stretch.stop)
        ):
            return None
        if stretch.cuts is not None:
            return stretch.cuts
        most = _MOST_CUTS * len(stretch.operators) // max(1, self._tracer.tape.position)
        return cuts_of(stretch, list(self._keys), max(1, most))

    def _call_at(self, position: int) -> int:
        return call_at(self._starts, position)

    def _in_calls(self, start: int, stop: int) -> tuple[int, int]:
        return self._call_at(start), stop if stop == TO_THE_END else bisect.bisect_left(self._starts, stop)

    def trace(self, runs: Sequence[ProgramRun]) -> Trace:
        tracer, tape, kept = self._tracer, self._tracer.tape, self._holders.caller
        flows, lifetimes = tracer.flows.values(), list(self._lifetimes())
        waiting = profile(flows, 0, tape.position + 1)
        if any(cuts is not None for cuts in self._cuts.values()):
            edges = enumerate(itertools.pairwise([*self._starts, tape.position + 1]))
            lifetimes += (Lifetime(int(waiting[a:b].max(initial=0)), i, i + 1) for i, (a, b) in edges)
        else:
            lifetimes += (Lifetime(nbytes, *self._in_calls(start, stop)) for nbytes, start, stop in flows)
        spent: Counter[int] = Counter()
        for life in (life for life in self._droppable if life.is_for_replay and not life.is_weight):
            if (reader := self._call_at(life.first_read or 0)) > self._call_at(life.born):
                spent[reader] += life.nbytes
        counted = profile(self._counted_twice(), 0, tape.position + 1)
        costs = Costs(self._droppable, self._keys, waiting, counted, spent, self._call_at, tape.replays)
        return Trace(
            tuple(
                self._entry(entry, start, costs)
                for entry, start in zip(tracer.entries, tracer.starts, strict=True)
            ),
            tuple(
                Leaf(key, n, *self._in_calls(start, stop)) for key, n, start, stop in tracer.leaves.values()
            ),
            tuple(lifetimes),
            frozenset((self._call_at(r.first), o) for r in runs for o in r.returned_among(kept)),
            spilled=tuple(
                (self._call_at(e.last_use), e.nbytes) for e in tape.holding.spilled if e in self._keys
            ),
            starts=tuple(self._starts),
            reaches_over=any(life.first_read is not None or life.is_for_backward for life in self._droppable),
            notes=tuple(tracer.notes),
        )

    def _counted_twice(self) -> Iterator[tuple[int, int, int]]:
        stops = [*self._starts[1:], self._tracer.tape.position]
        for life in self._droppable:
            if life.released is not None and not life.is_weight:
                first, last = (stops[self._call_at(position)] for position in (life.born, life.last_use))
                yield life.nbytes, first, min(last, life.released)

    def _lifetimes(self) -> Iterator[Lifetime]:
        """Of what no plan can drop."""
        lives = {key: life for life, key in self._keys.items()}
        spilled = set(self._tracer.tape.holding.spilled)
        for key, block in list(self._tracer.account.blocks.items()):
            life = lives.get(key)
            if key in self._holders.caller:
                yield Lifetime(block.nbytes, 0, TO_THE_END)
            elif key in self._holders.eager_code or block.is_copy:
                yield Lifetime(block.nbytes, 0 if self._retained else self._call_at(block.born), TO_THE_END)
            elif life is not None and not life.droppable:
                first = 0 if self._retained else self._call_at(min(life.born, life.first_saver or life.born))
                stop = self._call_at(life.last_use) + 1 if life in spilled else TO_THE_END
                yield Lifetime(life.nbytes if life in spilled else block.nbytes, first, stop)

    def _entry(self, entry: ProgramCall | EagerStretch | Stretch, start: int, costs: Costs) -> Entry:
        if isinstance(entry, ProgramCall):
            lives = self._tracer.tape.returned.get(start, {}).items()
            handed = [
                (slot, life)
                for slot, life in lives
                if life in self._droppable or (life.droppable and life not in self._keys)
            ]
            values = tuple((slot, self._value(life)) for slot, life in handed)
            counted_bytes = int(costs.counted_bytes[start : start + entry.length].min())
            return replace(entry, handed=values, counted_bytes=counted_bytes)
        if isinstance(entry, EagerStretch):
            # By the time that backward reaches us, the caller's loss has let go of these.
            reads = self._tracer.loss_reads.items() if entry.name == CALLERS_LOSS else ()
            let_go = sum(nbytes for key, nbytes in reads if key not in self._holders.caller)
            return replace(entry, backward_bytes=entry.backward_bytes + let_go)
        if (cuts := self._cuts[id(entry)]) is None:
            return EagerStretch(NAME, entry.peak_bytes, 0, follows=costs.replayable)
        parts = [
            (a, entry.operators[a - start : b - start])
            for a, b in itertools.pairwise([start, *cuts, entry.stop])
        ]
        calls = (
            call_of(part, first, self._born_in(first, first + len(part)), costs) for first, part in parts
        )
        return TapedStretch(
            tuple(calls), tuple(part[0].anchor for _, part in parts[1:]), len(entry.operators)
        )

    def _value(self, life: Life) -> Value:
        return Value(
            life.nbytes,
            self._call_at(life.last_use if life in self._keys else life.born),
            life.released is None,
        )
