"""A fitted model's variants. Equal segments share theirs, so repeated layers are traced and compiled once."""

import weakref
from dataclasses import dataclass

import torch

from tightfit import _torch
from tightfit.capture.heads import Head
from tightfit.capture.ops import Spec
from tightfit.capture.rows import Rows
from tightfit.capture.segment import Segment, sizes_by_symbol
from tightfit.device.backends import backend_of, fitting_device
from tightfit.device.rates import Rates
from tightfit.variants.aten import AtenGraph
from tightfit.variants.decompositions import for_inductor
from tightfit.variants.inductor import InductorGraph
from tightfit.variants.joint import Traits, trace
from tightfit.variants.nodes import storages
from tightfit.variants.partition import save_sets
from tightfit.variants.sizes import Sizer
from tightfit.variants.tiled_head import tiled_heads
from tightfit.variants.tiled_rows import tiled_rows
from tightfit.variants.variant import Engine, PartitionedGraph, Traced, Variant


@dataclass(frozen=True, eq=False)
class Menu:
    """A segment's variants at fixed sizes. The first holds the least during forward."""

    segment: Segment
    sizes: tuple[int, ...]
    traits: Traits
    variants: tuple[Variant, ...]
    tangents: tuple[Spec, ...]
    output_bytes: tuple[int, ...]  # of each output's storage
    updated_bytes: int
    device: torch.device


class Library:
    """Traces each distinct segment once, and gives its variants at any size."""

    def __init__(self, compile: bool | None) -> None:
        self._compile = compile
        self._traces: dict[Segment, list[list[PartitionedGraph]]] = {}
        self._menus: weakref.WeakValueDictionary[tuple[Segment, tuple[int, ...]], Menu] = (
            weakref.WeakValueDictionary()
        )
        self.compiles = 0

    def has_traced(self, segment: Segment) -> bool:
        return bool(self._traces.get(segment))

    def menu(self, segment: Segment, sizes: tuple[int, ...], tiling: Head | Rows | None = None) -> Menu:
        """Raises Untraceable."""
        menu = self._menus.get((segment, sizes))
        if menu is None:
            with _torch.untouched_by_caller():
                menu = self._menus[segment, sizes] = self._make_menu(segment, sizes, tiling)
        return menu

    def rates(self, device: torch.device) -> Rates:
        return self._rates(device, nominal=False)

    def _rates(self, device: torch.device, nominal: bool) -> Rates:
        return backend_of(device).nominal_rates if nominal else backend_of(device).rates

    def _make_menu(self, segment: Segment, sizes: tuple[int, ...], tiling: Head | Rows | None) -> Menu:
        device = fitting_device(spec.device for spec in (*segment.outputs, *segment.inputs))
        partitions = self._partitions(segment, sizes, device)
        joint, rates = partitions[0].joint, self._rates(device, nominal=False)
        lean = Traced(partitions[0], sizes, rates, None)
        lean.prepare()
        tiled = [] if tiling is None else self._tiled(segment, sizes, tiling, joint.traits, rates)
        others = [Traced(partition, sizes, rates, lean) for partition in partitions[1:]]
        variants: tuple[Variant, ...] = (*tiled, lean, *others)
        size = Sizer(joint.symbols, sizes)
        tangents = tuple(Spec.of(node.meta["val"]).map(size) for node in joint.tangents)
        output_bytes = tuple(size(*storages(node).values()) for node in joint.outputs)
        updated_bytes = sum(size(*storages(node).values()) for node in joint.updates)
        return Menu(segment, sizes, joint.traits, variants, tangents, output_bytes, updated_bytes, device)

    def _tiled(
        self, segment: Segment, sizes: tuple[int, ...], tiling: Head | Rows, traits: Traits, rates: Rates
    ) -> list[Variant]:
        size = Sizer([*sizes_by_symbol(sizes)], sizes)
        inputs, outputs = ([spec.map(size) for spec in specs] for specs in (segment.inputs, segment.outputs))

        def tiles(rows: int) -> tuple[Variant, ...]:
            return self.menu(tiling.tile, (rows,)).variants

        if isinstance(tiling, Head):
            return tiled_heads(tiling, inputs, outputs[0], tiles, rates)
        return tiled_rows(tiling, inputs, outputs, traits.differentiable_inputs, tiles, rates)

    def _partitions(
        self, segment: Segment, sizes: tuple[int, ...], device: torch.device
    ) -> list[PartitionedGraph]:
        traces = self._traces.setdefault(segment, [])
        for partitions in traces:
            if partitions[0].joint.holds_for(sizes):
                return partitions
        fused = backend_of(device).compiles if self._compile is None else self._compile
        engine: Engine = InductorGraph if fused else AtenGraph
        joint = trace(segment, sizes, for_inductor() if fused else None)
        sets = save_sets(joint, self._rates(device, nominal=True), fused)
        names = ["recompute", *["recompute some"] * (len(sets) - 2), "keep"][-len(sets) :]
        traces.append(
            [
                PartitionedGraph(name, joint, saved, engine, fused)
                for name, saved in zip(names, sets, strict=True)
            ]
        )
        self.compiles += 1
        return traces[-1]
