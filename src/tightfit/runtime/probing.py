"""Classifies a graph's attention masks ahead of each call, as cheaply as it can."""

from collections.abc import Callable
from typing import Any

from tightfit import _torch
from tightfit.capture import masks
from tightfit.capture.ops import Expr, Graph, Op
from tightfit.runtime.eager import last_reads, run_eagerly
from tightfit.runtime.recent import Recent
from tightfit.runtime.scope import Scope

Kinds = tuple[masks.Kind, ...]
_SIZES = 512


class Prober:
    """The first call at each size is watched, to learn its memory. Later ones run at full speed.

    Masks that follow from sizes alone are not computed again, which on a GPU spares a synchronisation.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self.probe = graph, masks.probe_of(graph)
        self._last_reads = last_reads(self.probe.ops, self.probe.masks)
        read = {*self.probe.masks, *(read for op in self.probe.ops for read in op.reads)}
        self._by_sizes_alone = read <= set(self.probe.ops)
        self._known: Recent[tuple[int, ...], tuple[Kinds, int]] = Recent(_SIZES)

    def kinds(self, scope: Scope, given: dict[Op, Any], sizes: dict[Expr, int]) -> Kinds:
        if not self.probe.masks:
            return ()
        key, fitted = tuple(sizes.values()), scope.fitted
        kinds, nbytes = self._known.get(key) or (None, 0)
        if kinds is None or fitted.fake_mode is not None or not (self._by_sizes_alone or scope.has(nbytes)):
            kinds = self._classify(fitted.kind_of, given, sizes)
            return self._known.put(key, (kinds, scope.notes.passing_bytes))[0]
        scope.notes.passed(nbytes)  # even if nothing runs, so that the step looks like the last
        if self._by_sizes_alone:
            return kinds
        with _torch.without_dispatch_modes():
            return self._classify(fitted.kind_of, given, sizes)

    def _classify(
        self, kind_of: Callable[..., masks.Kind], given: dict[Op, Any], sizes: dict[Expr, int]
    ) -> Kinds:
        values = dict(given)
        for op, dead in zip(self.probe.ops, self._last_reads, strict=True):
            run_eagerly(self._graph, op, values, sizes, dead)
        return tuple(kind_of(values[op], masks.Recipe(op, given, sizes)) for op in self.probe.masks)
