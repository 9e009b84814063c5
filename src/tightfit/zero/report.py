"""The one small message by which ranks agree on what to do with their gradients next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tightfit.zero.collectives import Team
from tightfit.zero.gradients import averaged, edits_of, history_of, holding_of, unreduced
from tightfit.zero.partition import Bundle


@dataclass(frozen=True)
class Report:
    """What a rank holds. Every field merges by maximum, so a merged flag reads "on some rank"."""

    in_backward: int  # a round is starting, and the other fields mean nothing
    rewriting: int  # has run a method of the wrapped optimizer that writes weights
    settling: int  # has not
    sparse: int  # one more than the index of a parameter with a sparse gradient, or 0
    used: list[int]  # for each parameter
    histories: list[int]  # two for each parameter, as `_both_signs` gives them
    edits: list[int]  # the same
    trainable: list[int]  # this and the rest are for each bundle
    unreduced: list[int]
    sharded: list[int]  # has gradients that are not yet whole and averaged
    ready_at: list[int]  # how far into the latest backward its last gradient arrived

    @classmethod
    def of(cls, bundles: Sequence[Bundle], arrivals: Mapping[Tensor, int], rewriting: bool) -> "Report":
        local = {param: unreduced(param) for bundle in bundles for param in bundle.params}
        sparse = [
            number
            for number, gradient in enumerate(local.values(), 1)
            if gradient is not None and gradient.layout != torch.strided
        ]
        members = [bundle.params for bundle in bundles]
        return cls(
            False,
            rewriting,
            not rewriting,
            max(sparse, default=0),
            [held.used if (held := holding_of(param)) else param.grad is not None for param in local],
            _both_signs(map(history_of, local)),
            _both_signs(map(edits_of, local)),
            [any(p.requires_grad for p in params) for params in members],
            [any(local[p] is not None for p in params) for params in members],
            [any(p.grad is not None and not averaged(p.grad) for p in params) for params in members],
            [max(arrivals.get(p, 0) for p in params) for params in members],
        )

    def merged(self, team: Team) -> "Report":
        """Wait for every rank's report, and return their maximum."""
        lists = [
            self.used,
            self.histories,
            self.edits,
            self.trainable,
            self.unreduced,
            self.sharded,
            self.ready_at,
        ]
        scalars = [self.in_backward, self.rewriting, self.settling, self.sparse]
        values = [*scalars, *(value for each in lists for value in each)]
        merged = iter(team.channel.maximum(values))
        flags, *rest = (list(islice(merged, count)) for count in (len(scalars), *map(len, lists)))
        return Report(*flags, *rest)  # type: ignore[arg-type]

    @staticmethod
    def announce(team: Team, params: int, bundles: int) -> list[Any]:
        """Start a report that says only `in_backward`. No answer can change that, so nobody waits for one."""
        return team.channel.post([1] * (4 + 5 * params + 4 * bundles))


def _both_signs(values: Iterable[int]) -> list[int]:
    """Follow each value by its negative, so that merging gives the smallest as well as the largest."""
    return [signed for value in values for signed in (value, -value)]


def differing(merged: Sequence[int]) -> list[bool]:
    """Return, for each value that was sent with both signs, whether any two ranks' differ."""
    return [largest != -negated for largest, negated in zip(merged[::2], merged[1::2], strict=True)]
