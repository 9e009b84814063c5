"""The one small message by which ranks agree on what to do with their gradients next."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice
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
    failed: int  # cannot finish this step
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
    def of(
        cls, bundles: Sequence[Bundle], arrivals: Mapping[Tensor, int], failed: bool, rewriting: bool
    ) -> "Report":
        local = {param: unreduced(param) for bundle in bundles for param in bundle.params}
        sparse = [
            number
            for number, gradient in enumerate(local.values(), 1)
            if gradient is not None and gradient.layout != torch.strided
        ]
        members = [bundle.params for bundle in bundles]
        return cls(
            False,
            failed,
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
        scalars = [self.in_backward, self.failed, self.rewriting, self.settling, self.sparse]
        values = [*scalars, *(value for each in lists for value in each)]
        merged = iter(team.channel.maximum(values))
        flags, *rest = (list(islice(merged, count)) for count in (len(scalars), *map(len, lists)))
        return Report(*flags, *rest)  # type: ignore[arg-type]

    @property
    def in_step(self) -> bool:
        """Whether all ranks have done the same to every gradient. The report must be merged."""
        return not any(_differing(self.histories + self.edits))

    def diverged(self, params: Sequence[Tensor], team: Team) -> list[Tensor]:
        """Return those of all `params` for which ranks hold shares of different gradients. All call it."""
        used = set(compress(params, self.used))
        found = [param for param in compress(params, _differing(self.histories)) if param in used]
        edited = list(compress(params, _differing(self.edits)))
        if found or not edited:
            return found
        # An edit may have changed nothing. Whole gradients can tell, at the price of reading them.
        sums = torch.stack([_checksum(param) for param in edited])
        signed = team.maximum_(torch.stack([sums, -sums], dim=1))
        return list(compress(edited, _differing(signed.flatten().tolist())))

    @staticmethod
    def announce(team: Team, params: int, bundles: int) -> list[Any]:
        """Start a report that says only `in_backward`. No answer can change that, so nobody waits for one."""
        return team.channel.post([1] * (5 + 5 * params + 4 * bundles))


def _checksum(param: Tensor) -> Tensor:
    whole = param.new_zeros(1) if param.grad is None else param.grad.detach()
    return whole.abs().sum(dtype=torch.float64).nan_to_num(-1)


def _both_signs(values: Iterable[int]) -> list[int]:
    """Follow each value by its negative, so that merging gives the smallest as well as the largest."""
    return [signed for value in values for signed in (value, -value)]


def _differing(merged: Sequence[float]) -> list[bool]:
    """Return, for each value that was sent with both signs, whether any two ranks' differ."""
    return [largest != -negated for largest, negated in zip(merged[::2], merged[1::2], strict=True)]
