"""Classifies a graph's attention masks ahead of each call, as cheaply as it can."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tightfit import _torch
from tightfit._recent import Recent
from tightfit.capture import masks
from tightfit.capture.interpreter import Interpreter
from tightfit.capture.ops import Expr, Graph, Op
from tightfit.capture.programs import last_reads
from tightfit.device.backends import is_host
from tightfit.runtime.step import Step

Kinds = tuple[masks.MaskKind, ...]
_SIZES = 512


class MaskReading:
    """The kinds of a graph's masks, for the sizes and the very tensors that one call was given."""

    def __init__(self, kinds: Kinds, facts: list[Any], tensors: Sequence[Tensor]) -> None:
        self.kinds, self._facts, self._tensors = kinds, facts, list(map(weakref.ref, tensors))
        self.storages = set(map(_torch.storage_id, tensors))  # the scope forgets it when one is written

    def holds_for(self, facts: list[Any], tensors: Sequence[Tensor]) -> bool:
        return all(ref() is t for ref, t in zip(self._tensors, tensors, strict=True)) and facts == self._facts


def _is_watched(tensor: Tensor) -> bool:
    """Whether a write to it would be noticed, which one through NumPy to a host tensor is not."""
    return _torch.has_plain_storage(tensor) and not (is_host(tensor.device) or tensor.is_inference())


class MaskProber:
    """Computes a graph's masks. The first time at each size is watched, to learn its memory.

    Reading a mask makes the host wait for a GPU. So masks that follow from sizes alone are read once, and
    a graph that one forward calls again with the same tensors, as for each layer, does not read them again.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self.probe = graph, masks.probe_of(graph)
        self._last_reads = last_reads(self.probe.ops, self.probe.masks)
        read = [*self.probe.masks, *(read for op in self.probe.ops for read in op.reads)]
        self._sources = [op for op in dict.fromkeys(read) if op not in self.probe.ops]
        self._known: Recent[tuple[int, ...], tuple[Kinds, int]] = Recent(_SIZES)

    def kinds(self, step: Step, given: dict[Op, Any], sizes: dict[Expr, int]) -> Kinds:
        if not self.probe.masks:
            return ()
        tensors = _torch.tensor_leaves(sources := [given[op] for op in self._sources])
        if not sources or not all(map(_is_watched, tensors)):
            return self._read(step, given, sizes)
        facts = [
            (_torch.storage_id(s), s.storage_offset(), _torch.version(s)) if isinstance(s, Tensor) else s
            for s in sources
        ]
        reading, facts = step.scope.mask_readings.get(self), [*facts, *sizes.values()]
        if reading is None or not reading.holds_for(facts, tensors):
            reading = MaskReading(self._read(step, given, sizes), facts, tensors)
            step.scope.mask_readings[self] = reading
        return reading.kinds

    def _read(self, step: Step, given: dict[Op, Any], sizes: dict[Expr, int]) -> Kinds:
        key, is_dry = tuple(sizes.values()), step.scope.fitted.fake_mode is not None
        kinds, nbytes = self._known.get(key) or (None, 0)
        if kinds is None or is_dry or (self._sources and nbytes > step.meter.free_bytes()):
            kinds = self._classify(step, given, sizes)
            return self._known.put(key, (kinds, step.scope.tracer.passing_bytes))[0]
        step.scope.tracer.passed(nbytes)  # even if nothing runs, so that the step looks like the last
        if not self._sources:
            return kinds
        with _torch.without_dispatch_modes():
            return self._classify(step, given, sizes)

    def _classify(self, step: Step, given: dict[Op, Any], sizes: dict[Expr, int]) -> Kinds:
        interpreter = Interpreter(dict(given), sizes, self._graph.first_mode)
        for op, dead in zip(self.probe.ops, self._last_reads, strict=True):
            interpreter.values[op] = interpreter.result_of(op)
            interpreter.forget(dead)
        recipes = [masks.Recipe(op, given, sizes) for op in self.probe.masks]
        return step.scope.fitted.kinds_of(interpreter.filled(self.probe.masks), recipes)
