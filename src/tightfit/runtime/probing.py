"""Classifies a graph's attention masks ahead of each call, as cheaply as it can."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tightfit import _torch
from tightfit.capture import masks
from tightfit.capture.ops import Expr, Graph, Op
from tightfit.device.backends import is_host
from tightfit.runtime.eager import last_reads, run_eagerly
from tightfit.runtime.recent import Recent
from tightfit.runtime.scope import Scope

Kinds = tuple[masks.Kind, ...]
_SIZES = 512


class Reading:
    """The kinds of a graph's masks, for the sizes and the very tensors that one call was given."""

    def __init__(self, kinds: Kinds, sizes: tuple[int, ...], sources: Sequence[Any]) -> None:
        self.kinds, self._facts = kinds, self._facts_of(sizes, sources)
        tensors = _torch.tensor_leaves(sources)
        self._tensors = list(map(weakref.ref, tensors))
        self.storages = set(map(_torch.storage_id, tensors))  # the scope forgets it when one is written

    @staticmethod
    def _facts_of(sizes: tuple[int, ...], sources: Sequence[Any]) -> list[Any]:
        return [
            sizes,
            *((_torch.address(s), _torch.version(s)) if isinstance(s, Tensor) else s for s in sources),
        ]

    def holds_for(self, sizes: tuple[int, ...], sources: Sequence[Any]) -> bool:
        same = all(ref() is t for ref, t in zip(self._tensors, _torch.tensor_leaves(sources), strict=True))
        return same and self._facts == self._facts_of(sizes, sources)


def _is_watched(tensor: Tensor) -> bool:
    """Whether a write to it would be noticed, which one through NumPy to a host tensor is not."""
    return _torch.has_plain_storage(tensor) and not (is_host(tensor.device) or tensor.is_inference())


class Prober:
    """The first call at each size is watched, to learn its memory. Later ones run at full speed.

    Reading a mask makes the host wait for a GPU. So masks that follow from sizes alone are read once, and
    a graph that one forward calls again with the same tensors, as for each layer, does not read them again.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self.probe = graph, masks.probe_of(graph)
        self._last_reads = last_reads(self.probe.ops, self.probe.masks)
        read = [*self.probe.masks, *(read for op in self.probe.ops for read in op.reads)]
        self._sources = [op for op in dict.fromkeys(read) if op not in self.probe.ops]
        self._known: Recent[tuple[int, ...], tuple[Kinds, int]] = Recent(_SIZES)

    def kinds(self, scope: Scope, given: dict[Op, Any], sizes: dict[Expr, int]) -> Kinds:
        if not self.probe.masks:
            return ()
        sources, at = [given[op] for op in self._sources], tuple(sizes.values())
        if not sources or not all(map(_is_watched, _torch.tensor_leaves(sources))):
            return self._read(scope, given, sizes)
        reading = scope.mask_readings.get(self)
        if reading is None or not reading.holds_for(at, sources):
            reading = scope.mask_readings[self] = Reading(self._read(scope, given, sizes), at, sources)
        return reading.kinds

    def _read(self, scope: Scope, given: dict[Op, Any], sizes: dict[Expr, int]) -> Kinds:
        key, fitted = tuple(sizes.values()), scope.fitted
        kinds, nbytes = self._known.get(key) or (None, 0)
        if kinds is None or fitted.fake_mode is not None or (self._sources and not scope.has(nbytes)):
            kinds = self._classify(fitted.kinds_of, given, sizes)
            return self._known.put(key, (kinds, scope.notes.passing_bytes))[0]
        scope.notes.passed(nbytes)  # even if nothing runs, so that the step looks like the last
        if not self._sources:
            return kinds
        with _torch.without_dispatch_modes():
            return self._classify(fitted.kinds_of, given, sizes)

    def _classify(
        self, kinds_of: Callable[..., Kinds], given: dict[Op, Any], sizes: dict[Expr, int]
    ) -> Kinds:
        values, found = dict(given), self.probe.masks
        for op, dead in zip(self.probe.ops, self._last_reads, strict=True):
            run_eagerly(self._graph, op, values, sizes, dead)
        return kinds_of([values[op] for op in found], [masks.Recipe(op, given, sizes) for op in found])
