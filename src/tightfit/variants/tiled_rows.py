"""A variant that runs a row-wise segment a few rows at a time, and recomputes each tile in backward."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.capture.ops import Spec
from tightfit.capture.rows import Rows
from tightfit.device.rates import Rates
from tightfit.planner.chain import Option
from tightfit.variants.tiled_head import Variants
from tightfit.variants.variant import Variant

_TILES = 4
_FEWEST_ROWS = 256  # in a tile; below that matrix products slow down


def tiled_rows(
    rows: Rows,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    wanted: Sequence[int],
    tiles: Variants,
    rates: Rates,
) -> list[Variant]:
    count = math.prod(outputs[0].shape[:-1])
    if count < _TILES * _FEWEST_ROWS:
        return []
    size = -(-count // (64 * _TILES)) * 64
    variants = {length: tiles(length)[0] for length in {size, count % size or size}}
    if any(variant.private_saved or variant.saved_outputs for variant in variants.values()):
        return []
    return [_TiledRows(rows, inputs, outputs, wanted, variants, rates)]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _TiledRows:
    """A variant that runs a row-wise segment on some rows at a time."""

    saved_outputs: frozenset[int] = frozenset()
    private_saved: Sequence[int] = ()
    saved_sizes: Sequence[int] = ()
    gradient_strides: Sequence[tuple[int, ...]] = ()
    spends_saved = False
    is_ready = True

    def __init__(
        self,
        rows: Rows,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        wanted: Sequence[int],
        variants: dict[int, Variant],
        rates: Rates,
    ) -> None:
        self._rowed, self._inputs, self._outputs = rows.inputs, inputs, outputs
        self._wanted, self._variants, self._rates = wanted, variants, rates
        self._count, self._size = math.prod(outputs[0].shape[:-1]), max(variants)
        self.name = f"tile by {self._size} rows, twice"
        self.inputs_read = self.recomputes_from = frozenset(range(len(inputs)))

    def prepare(self) -> None:
        """Its tiles run their leanest variants, which are always ready."""

    def option(self, freed: Collection[int]) -> Option:
        tile, share = self._variants[self._size].option(()), self._count / self._size
        outputs = sum(spec.nbytes for spec in self._outputs)
        flowing = sum(self._inputs[p].nbytes for p in self._wanted if p in self._rowed)
        weights = [self._inputs[p] for p in self._wanted if p not in self._rowed]
        sums = sum(math.prod(spec.shape) * _wide(spec.dtype).itemsize for spec in weights)
        return Option(
            self.name,
            round(share * tile.forward_ns + 2 * outputs / self._rates.bytes_per_ns),
            round(share * tile.backward_ns + (2 * flowing + 3 * share * sums) / self._rates.bytes_per_ns),
            0,
            outputs + tile.forward_bytes,
            flowing
            + sums
            + tile.backward_bytes
            + max((2 * spec.nbytes for spec in weights if spec.dtype.itemsize < 4), default=0),
        )

    def _places(self) -> Iterator[tuple[slice, Variant]]:
        for start in range(0, self._count, self._size):
            stop = min(start + self._size, self._count)
            yield slice(start, stop), self._variants[stop - start]

    def _part(self, tensor: Tensor, place: slice) -> Tensor:
        return tensor.view(self._count, *(1,) * (tensor.ndim - 2), tensor.shape[-1])[place]

    def _parts(self, inputs: Sequence[Any], place: slice) -> list[Any]:
        return [self._part(tensor, place) if p in self._rowed else tensor for p, tensor in enumerate(inputs)]

    def forward(self, inputs: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor], list[Tensor]]:
        outputs = [spec.empty({}) for spec in self._outputs]
        for place, variant in self._places():
            parts = list(variant.forward(self._parts(inputs, place))[0])
            for output in outputs:
                self._part(output, place).copy_(parts.pop(0))
        return outputs, (), []

    def backward(
        self, inputs: list[Tensor | None], saved: list[Tensor], tangents: list[Tensor | None]
    ) -> Sequence[Tensor | None]:
        totals: dict[int, Tensor] = {}
        for place, variant in self._places():
            given = [None if tangent is None else self._part(tangent, place) for tangent in tangents]
            self._add(totals, place, variant.backward(self._parts(inputs, place), [], given))
        return [totals.pop(p).to(self._inputs[p].dtype) if p in totals else None for p in self._wanted]

    def _add(self, totals: dict[int, Tensor], place: slice, gradients: Sequence[Tensor | None]) -> None:
        for position, gradient in zip(self._wanted, gradients, strict=True):
            if gradient is None:
                continue
            if position in self._rowed:
                if position not in totals:
                    totals[position] = self._inputs[position].empty({})
                self._part(totals[position], place).copy_(gradient)
            elif position in totals:
                totals[position].add_(gradient)
            else:
                totals[position] = gradient.to(_wide(gradient.dtype), copy=True)
