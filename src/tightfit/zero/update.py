"""The step: fetch the state, update the owned parts, gather the new weights.

An optimizer that may be stepped a bucket at a time is: while one bucket is updated, the next one's state is
arriving and the previous one's weights are leaving. Any other is called once, on this rank's whole share.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tightfit._torch import step_without_hooks
from tightfit.zero import gradients
from tightfit.zero.collectives import Gather, Team
from tightfit.zero.kinds import Kind
from tightfit.zero.loan import Loan
from tightfit.zero.partition import Bucket, Bundle, Part
from tightfit.zero.share import Share


class Updater:
    """Runs the optimizer's step on this rank's share, and gathers the new weights on every rank."""

    def __init__(
        self, team: Team, share: Share, bundles: Sequence[Bundle], kind: Kind, overlap: bool
    ) -> None:
        self.team, self.share = team, share
        self._bundles, self._kind, self._overlap = bundles, kind, overlap
        self.stepped: set[Tensor] = set()  # the parameters that have had a gradient, the same on all ranks

    def buckets(self, params: Collection[Tensor]) -> list[Bucket]:
        """Return the buckets that hold any of `params`."""
        every = (bucket for bundle in self._bundles for bucket in bundle.buckets)
        return [b for b in every if any(part.param in params for parts in b.parts for part in parts)]

    @torch.no_grad()
    def step(self, used: set[Tensor]) -> None:
        """Step the parameters in `used`, which have a gradient."""
        if self._kind.by_bucket:
            self._step_by_bucket(used)
        else:
            with self._whole_share(used):
                step_without_hooks(self.share.optimizer)

    @torch.no_grad()
    def step_with(self, closure: Callable[[], Any], settle: Callable[[], set[Tensor]]) -> Any:
        """Let the optimizer call `closure` itself, on whole weights. Return what the first call returned."""
        losses: list[Any] = []

        def evaluate() -> Any:
            with torch.no_grad():
                stack.close()
            with torch.enable_grad():
                losses.append(closure())
            with torch.no_grad():
                stack.enter_context(self._whole_share(settle()))
            # Ranks that saw different losses would take different steps.
            return self.team.mean(losses[-1])

        with ExitStack() as stack:
            stack.enter_context(self._whole_share(settle()))
            step_without_hooks(self.share.optimizer, evaluate)
        return next(iter(losses), None)

    def _begin(self, used: set[Tensor], whole_share: bool) -> Loan:
        self.share.begin()
        self.stepped |= used
        return Loan(self.share, partial(_gradient_if_used, used), whole_share)

    def _step_by_bucket(self, used: set[Tensor]) -> None:
        loan, buckets = self._begin(used, whole_share=False), self.buckets(used)
        owned = [[part for part in bucket.parts[self.team.rank] if part.param in used] for bucket in buckets]
        owned = owned or [[]]  # with no gradient at all there is still a step, which an optimizer may count

        def updated() -> Iterator[Bucket]:
            arriving = loan.fetch(owned[0])
            for number, (parts, following) in enumerate(zip(owned, [*owned[1:], []], strict=True)):
                arrived, arriving = arriving, loan.fetch(following)
                with loan.lending(parts, arrived):
                    step_without_hooks(self.share.optimizer)
                del arrived
                yield from buckets[number : number + 1]

        try:
            self._gather(loan, updated(), used)
        finally:
            loan.finish()
        _outdate_graphs(used)
        if not self._kind.known:
            self.conclude(loan, (), failure=None)

    @contextmanager
    def _whole_share(self, used: set[Tensor]) -> Iterator[None]:
        loan, parts = self._begin(used, whole_share=True), list(self.share.proxies)
        try:
            with loan.lending(parts, loan.fetch(parts)):
                yield
        except Exception as error:
            self.conclude(loan, (), error)
        finally:
            loan.finish()
        # An optimizer may move a parameter that has no gradient, as Lookahead does.
        idle = {part.param for part in parts if part.param.requires_grad or self.share.get(part)}
        self.conclude(loan, used | idle, failure=None)
        _outdate_graphs(used)

    def conclude(self, loan: Loan, written: Collection[Tensor], failure: Exception | None) -> set[Tensor]:
        """Bring to all ranks what the optimizer did on each. Return the parameters that it wrote on any."""
        params = list(self.share.parts)
        flags = [failure is not None, *(p in chosen for chosen in (written, loan.dropped) for p in params)]
        failed, *merged = self.team.channel.any(flags)
        if failure is not None:
            raise failure
        if failed:
            raise RuntimeError(
                f"shard: {type(self.share.optimizer).__name__} raised on another rank, which has the cause"
            )
        written = set(compress(params, merged))
        self._gather(loan, self.buckets(written), written)
        for param in compress(params, merged[len(params) :]):
            param.grad = None
        return written

    def _gather(self, loan: Loan, buckets: Iterable[Bucket], written: Collection[Tensor]) -> None:
        def locate(part: Part) -> Tensor | None:
            return loan.weights_of(part) if part.param in written else None

        def deliver(bucket: Bucket, gather: Gather) -> None:
            gather.deliver()
            for part in (part for parts in bucket.parts for part in parts):
                if part.stop == part.param.numel():
                    loan.write_back(part.param)

        leaving: deque[tuple[Bucket, Gather]] = deque()
        for bucket in buckets:
            leaving.append((bucket, Gather(self.team, bucket, locate, bucket.dtype)))
            if len(leaving) > self._overlap:
                deliver(*leaving.popleft())
        if leaving:
            deliver(*leaving.pop())


def _gradient_if_used(used: set[Tensor], part: Part) -> Tensor | None:
    return gradients.read(part).view(part.shape) if part.param in used else None


def _outdate_graphs(params: Iterable[Tensor]) -> None:
    """Graphs that saved the old weights must fail, as they do after any optimizer's step."""
    torch.autograd.graph.increment_version(list(params))
