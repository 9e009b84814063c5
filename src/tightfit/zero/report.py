"""The one small message by which ranks agree on what to do with their gradients next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tightfit.zero.collectives import Team
from tightfit.zero.gradients import AVERAGED, holding_of, unreduced
from tightfit.zero.partition import Bundle


@dataclass(frozen=True)
class Report:
    """What a rank holds. Every field merges by maximum, so a merged flag reads "on some rank"."""

    in_backward: int  # a round is starting, and the other fields mean nothing
    sparse: int  # one more than the index of a parameter with a sparse gradient, or 0
    used: list[int]  # for each parameter; the remaining lists are for each bundle
    trainable: list[int]
    unreduced: list[int]
    sharded: list[int]  # has gradients that are not yet whole and averaged
    ready_at: list[int]  # how far into the latest backward its last gradient arrived

    @classmethod
    def of(cls, bundles: Sequence[Bundle], arrivals: Mapping[Tensor, int]) -> "Report":
        local = {param: unreduced(param) for bundle in bundles for param in bundle.params}
        sparse = [
            number
            for number, gradient in enumerate(local.values(), 1)
            if gradient is not None and gradient.layout != torch.strided
        ]
        members = [bundle.params for bundle in bundles]
        return cls(
            False,
            max(sparse, default=0),
            [held.used if (held := holding_of(param)) else param.grad is not None for param in local],
            [any(p.requires_grad for p in params) for params in members],
            [any(local[p] is not None for p in params) for params in members],
            [any(p.grad is not None and not hasattr(p.grad, AVERAGED) for p in params) for params in members],
            [max(arrivals.get(p, 0) for p in params) for params in members],
        )

    def merged(self, team: Team) -> "Report":
        """Wait for every rank's report, and return their maximum."""
        lists = [self.used, self.trainable, self.unreduced, self.sharded, self.ready_at]
        values = [self.in_backward, self.sparse, *(value for each in lists for value in each)]
        merged = iter(team.channel.maximum(values))
        flags, *rest = (list(islice(merged, count)) for count in (2, *map(len, lists)))
        return Report(*flags, *rest)  # type: ignore[arg-type]

    @staticmethod
    def announce(team: Team, params: int, bundles: int) -> list[Any]:
        """Start a report that says only `in_backward`. No answer can change that, so nobody waits for one."""
        return team.channel.post([1] * (2 + params + 4 * bundles))
