"""The gradient buckets in flight, and how many of them there may be.

Buckets are waited for by count, never by polling: that bounds their memory, and keeps the order of
collectives the same on all ranks.
"""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from tightfit._torch import foreach_add_
from tightfit.zero.collectives import Gather, Reduction, Team
from tightfit.zero.gradients import Averaged, Holding, publish, shown_dtype
from tightfit.zero.history import after_reduction
from tightfit.zero.partition import Bucket, Bundle, Part

# A large parameter's buckets are all ready at once. Waiting for each would stall backward.
LONGEST_BURST = 4


class Traffic:
    """Starts buckets' collectives, and finishes the older ones as newer ones start."""

    def __init__(self, team: Team, overlap: bool) -> None:
        self._team, self._overlap = team, overlap
        self._flying: deque[Callable[[], None]] = deque()
        self._crossing: deque[Callable[[], None]] = deque()

    @torch.no_grad()
    def reduce(self, bundle: Bundle, holdings: Mapping[Tensor, Holding]) -> int:
        """Start averaging the bundle's local gradients into its shards. Return the bytes that this frees."""
        local = {}
        for param in bundle.params:
            holding = holdings[param]
            holding.history = after_reduction(holding.history)
            # A sparse gradient stays behind, for all ranks to refuse together when they settle.
            if holding.local is not None and holding.local.layout == torch.strided:
                local[param], holding.local = holding.local.contiguous(), None

        def locate(part: Part) -> Tensor | None:
            return part.of(local[part.param]) if part.param in local else None

        for count, bucket in enumerate(bundle.buckets, 1):
            reduction = Reduction(self._team, bucket, locate)
            self._flying.append(partial(self._cross, reduction, bucket, holdings))
            _finish(self._flying, keep=min(count, LONGEST_BURST) if self._overlap else 0)
        return sum(param.nbytes for param in local)

    def _cross(self, reduction: Reduction, bucket: Bucket, holdings: Mapping[Tensor, Holding]) -> None:
        reduction.cross_replicas()
        self._crossing.append(partial(self._land, reduction, bucket, holdings))
        _finish(self._crossing, keep=int(self._overlap and self._team.replicas is not None))

    def _land(self, reduction: Reduction, bucket: Bucket, holdings: Mapping[Tensor, Holding]) -> None:
        parts = bucket.parts[self._team.rank]
        means = dict(zip(parts, reduction.mean().split([part.size for part in parts]), strict=True))
        held = [part for part in parts if part in holdings[part.param].shards]
        if held:
            foreach_add_([holdings[p.param].shards[p] for p in held], [means.pop(p) for p in held])
        for part, mean in means.items():
            # A view would keep alive the whole of a buffer that has been added up already.
            holdings[part.param].shards[part] = mean.clone() if held else mean

    @torch.no_grad()
    def publish(self, bundle: Bundle, holdings: Mapping[Tensor, Holding], used: set[Tensor]) -> None:
        """Start turning the bundle's shards into whole, plain `.grad`s on every rank: stage 1."""
        dtype = shown_dtype(bundle.buckets[0].dtype)
        whole = {param: param.new_empty(param.shape, dtype=dtype) for param in bundle.params if param in used}
        for param in bundle.params:
            param.grad = None
            if param in whole:
                exact = holdings[param].shards if dtype == torch.bfloat16 else {}
                publish(param, whole[param], Averaged(exact, holdings[param].history))

        def locate(part: Part) -> Tensor | None:
            return part.of(whole[part.param]) if part.param in whole else None

        for bucket in bundle.buckets if whole else ():
            for part in bucket.parts[self._team.rank]:
                if (target := locate(part)) is not None:
                    # There is no shard if this rank alone dropped the gradient, as after a failed backward.
                    target[:] = holdings[part.param].shards.get(part, 0)
            self._flying.append(Gather(self._team, bucket, locate, dtype).deliver)
            _finish(self._flying, keep=int(self._overlap))

    @torch.no_grad()
    def drain(self) -> None:
        _finish(self._flying, keep=0)
        _finish(self._crossing, keep=0)


def _finish(queue: deque[Callable[[], None]], keep: int) -> None:
    while len(queue) > keep:
        queue.popleft()()
