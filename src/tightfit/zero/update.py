"""The step, a bucket at a time: fetch its state, update the owned parts, gather the new weights.

While one bucket is updated, the next one's state is arriving and the previous one's weights are leaving.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tightfit.device.staging import Copy
from tightfit.zero import gradients
from tightfit.zero.collectives import Gather, Team
from tightfit.zero.internals import step_without_hooks
from tightfit.zero.partition import Bucket, Part
from tightfit.zero.share import Share, has_axes, has_master


class Update:
    """One step of the parameters in `used`. The others keep their weights and get no state."""

    def __init__(self, team: Team, share: Share, groups: list[dict[str, Any]], used: set[Tensor]) -> None:
        self._team, self._share, self._groups, self._used = team, share, groups, used
        self._group_index = {param: index for index, group in enumerate(groups) for param in group["params"]}
        # Every call sees the settings as they were before the step, so a counter kept there advances once.
        self._settings = [dict(group) for group in groups]
        self._weights: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def run(self, buckets: Sequence[Bucket], by_bucket: bool, overlap: bool) -> None:
        buckets = [b for b in buckets if any(p.param in self._used for parts in b.parts for p in parts)]
        batches = [[bucket] for bucket in buckets] if by_bucket and buckets else [buckets]
        owned = [
            [part for bucket in batch for part in bucket.parts[self._team.rank] if part.param in self._used]
            for batch in batches
        ]
        leaving: list[tuple[Bucket, Gather]] = []
        arriving = self._fetch(owned[0])
        try:
            for batch, parts, following in zip(batches, owned, [*owned[1:], []], strict=True):
                arrived, arriving = arriving, self._fetch(following)
                self._update(parts, arrived)
                del arrived
                for bucket in batch:
                    leaving.append((bucket, Gather(self._team, bucket, self._locate, bucket.dtype)))
                    if len(leaving) > overlap:
                        self._deliver(*leaving.pop(0))
            if leaving:
                self._deliver(*leaving.pop())
        finally:
            if self._share.staging is not None:
                self._share.staging.finish()
        # Graphs that saved the old weights must fail, as they do after any optimizer's step.
        torch.autograd.graph.increment_version(list(self._used))

    def _locate(self, part: Part) -> Tensor | None:
        """Return the part's weights: a view of the parameter, or of a row-major copy that is written back."""
        if part.param not in self._used:
            return None
        if part.param not in self._weights:
            self._weights[part.param] = part.param.detach().contiguous()
        return part.of(self._weights[part.param])

    def _fetch(self, parts: list[Part]) -> Copy | None:
        staging = self._share.staging
        if staging is None:
            return None
        return staging.fetch([home for part in parts for home in _staged(self._share.get(part)).values()])

    def _update(self, parts: list[Part], arrived: Copy | None) -> None:
        with self._on_device(parts, arrived), self._bound(parts):
            optimizer = self._share.optimizer
            groups = [{**settings, "params": []} for settings in self._settings]
            for part in parts:
                groups[self._group_index[part.param]]["params"].append(self._share.proxies[part])
            for group in groups:
                group.pop("param_names", None)
            before = [dict(group) for group in groups]
            whole_groups, optimizer.param_groups = optimizer.param_groups, groups
            try:
                step_without_hooks(optimizer)
            finally:
                optimizer.param_groups = whole_groups
            for group, old, new in zip(self._groups, before, groups, strict=True):
                group |= {
                    key: value for key, value in new.items() if key != "params" and value is not old.get(key)
                }
            for part in filter(has_master, parts):
                self._weights_of(part).copy_(self._share.masters[part])

    def _weights_of(self, part: Part) -> Tensor:
        weights = self._locate(part)
        assert weights is not None
        return weights.view(part.shape)

    @contextmanager
    def _bound(self, parts: list[Part]) -> Iterator[None]:
        """Give each proxy its weights and its gradient."""
        share = self._share
        previous = {part: share.proxies[part].grad for part in parts}
        try:
            for part in parts:
                proxy, weights = share.proxies[part], self._weights_of(part)
                gradient = gradients.read(part).view(part.shape)
                if part in share.masters:
                    weights = gradients.follow_(share.masters[part], weights)
                elif has_master(part):
                    weights = share.masters[part] = weights.float()
                if proxy is not part.param:
                    proxy.data = weights
                proxy.grad = gradient
            yield
        finally:
            for part, kept in previous.items():
                proxy = share.proxies[part]
                proxy.grad = kept
                if proxy is not part.param:
                    proxy.data = proxy.new_empty(0)

    @contextmanager
    def _on_device(self, parts: list[Part], arrived: Copy | None) -> Iterator[None]:
        """Swap device copies in for the state that lives on the host, and send them home afterwards."""
        share, staging = self._share, self._share.staging
        if staging is None or arrived is None:
            yield
            return
        visitors = iter(staging.wait(arrived))
        homes = {part: _staged(share.get(part)) for part in parts}
        for part in parts:
            share.put(part, share.get(part) | {name: next(visitors) for name in homes[part]})
        try:
            yield
        finally:
            targets, sources = [], []
            for part in parts:
                state = share.get(part)
                for name, visitor in _staged(state).items():
                    home = homes[part].get(name)
                    if home is None or (home.shape, home.dtype) != (visitor.shape, visitor.dtype):
                        home = staging.allocate(visitor.shape, visitor.dtype)
                    state[name] = home
                    targets.append(home)
                    sources.append(visitor)
                share.put(part, state)
            staging.store(targets, sources)

    def _deliver(self, bucket: Bucket, gather: Gather) -> None:
        gather.deliver()
        for part in (part for parts in bucket.parts for part in parts):
            if part.stop == part.param.numel() and part.param in self._used:
                weights = self._weights.pop(part.param)
                if not part.param.is_contiguous():
                    part.param.copy_(weights)


def _staged(state: dict[str, Any]) -> dict[str, Tensor]:
    """Return the state that is worth moving. Scalars stay where the optimizer put them."""
    return {name: value for name, value in state.items() if has_axes(value)}
