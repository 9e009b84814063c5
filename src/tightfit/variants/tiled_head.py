"""Variants of a loss head that never hold more than a tile of logits.

Where the loss is a scalar, one of them forms the gradients during forward, so that backward only
scales them and no matrix product runs twice. Sums over tiles are kept in at least single precision.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tightfit.capture.heads import Head
from tightfit.capture.ops import Spec
from tightfit.device.backends import backend_of
from tightfit.device.rates import Rates
from tightfit.planner.chain import Option
from tightfit.variants.variant import Variant

_TILE_ROWS = (128, 512, 2048)
Variants = Callable[[int], Sequence[Variant]]  # of the tile segment, for a number of rows


def tiled_heads(
    head: Head, inputs: Sequence[Spec], loss: Spec, tiles: Variants, rates: Rates
) -> list[Variant]:
    rows = math.prod(inputs[head.labels].shape)
    # Without the caller's loss scale, gradients in float16 would underflow.
    early = head.reduction != "none" and head.tile.inputs[0].dtype is not torch.float16
    sizes = [size for size in _TILE_ROWS if 2 * size <= rows]
    # A late one holds the least during forward, so the smallest of those comes first.
    ways = [(size, False) for size in (sizes[:1] if early else sizes)] + [
        (size, True) for size in sizes if early
    ]
    return [_TiledHead(head, inputs, loss, tiles, rates, *way) for way in ways]


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype is not total.dtype and backend_of(total.device).widens_products:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


class _TiledHead:
    """A variant that computes a head and its loss on some rows at a time."""

    saved_outputs: frozenset[int] = frozenset()
    gradient_strides: Sequence[tuple[int, ...]] = ()

    def __init__(
        self,
        head: Head,
        inputs: Sequence[Spec],
        loss: Spec,
        tiles: Variants,
        rates: Rates,
        size: int,
        early: bool,
    ) -> None:
        self.name = f"tile by {size} rows" if early else f"tile by {size} rows, twice"
        self._head, self._specs, self._loss, self._rates = head, inputs, loss, rates
        self._size, self._early = size, early
        self._rows = math.prod(inputs[head.labels].shape)
        self._dtype = head.tile.inputs[0].dtype
        self._wide = torch.promote_types(self._dtype, torch.float32)
        self._tiles = {count: tiles(count) for count in {size, self._rows % size or size}}
        self._wanted = [position for position, spec in enumerate(inputs) if spec.requires_grad]
        self.private_saved: Sequence[int] = range(len(self._wanted) if early else 0)
        self.saved_sizes: Sequence[int] = ()  # they are few
        self.inputs_read = self.recomputes_from = frozenset(() if early else range(len(inputs)))
        self.spends_saved = early

    @property
    def is_ready(self) -> bool:
        return all(variants[-1].is_ready for variants in self._tiles.values())

    def prepare(self) -> None:
        for variants in self._tiles.values():
            variants[-1].prepare()

    def option(self, freed: Collection[int]) -> Option:
        head, specs, rates = self._head, self._specs, self._rates
        features, weight = specs[head.features], specs[head.weight]
        width, classes = features.shape[-1], head.tile.inputs[0].shape[-1]
        lean, full = (self._tiles[self._size][index].option(()) for index in (0, -1))
        logits = self._size * classes * self._dtype.itemsize
        # Products then widen their copies.
        narrow = self._dtype is not self._wide and not backend_of(features.device).widens_products
        fixed = 24 * self._rows + 4 * self._size * width * self._wide.itemsize
        fixed += (weight.dtype is not self._dtype) * classes * width * self._dtype.itemsize
        fixed += (not features.is_row_major) * features.nbytes
        parameters = [specs[p] for p in self._wanted if p != head.features]
        sums = sum(math.prod(spec.shape) * self._wide.itemsize for spec in parameters)
        gradients = sums + features.requires_grad * features.nbytes
        tile_forward = logits + max(2 * logits * narrow, lean.forward_bytes)
        tile_both = logits + max(
            2 * logits * narrow,
            full.forward_bytes,
            full.backward_bytes - logits * (0 not in self._tiles[self._size][-1].inputs_read),
        )
        narrowed = sum(spec.nbytes for spec in parameters if spec.dtype is not self._wide)
        count = math.ceil(self._rows / self._size)
        speed = rates.half_flops_per_ns if self._dtype.itemsize == 2 else rates.flops_per_ns
        product = 2 * self._rows * classes * width / speed
        product += count * (3 * rates.launch_ns + classes * width * self._dtype.itemsize / rates.bytes_per_ns)
        allocating_ns = count * rates.malloc_ns(logits)
        share = self._rows / self._size
        products = 1 + features.requires_grad + weight.requires_grad
        both_ns = (
            products * product
            + allocating_ns
            + share * (full.forward_ns + full.backward_ns)
            + 2 * count * sums / rates.bytes_per_ns
        )
        if self._early:
            scaling_ns = round(2 * gradients / rates.bytes_per_ns)
            return Option(
                self.name,
                round(both_ns),
                scaling_ns,
                gradients,
                fixed + gradients + tile_both,
                gradients + narrowed,
            )
        backward = gradients + max(fixed + tile_both, narrowed)
        return Option(
            self.name,
            round(product + allocating_ns + share * lean.forward_ns),
            round(both_ns),
            0,
            fixed + tile_forward,
            backward,
        )

    def _denominator(self, inputs: Sequence[Any]) -> Tensor | int:
        head = self._head
        if head.reduction != "mean":
            return 1
        labels = inputs[head.labels].reshape(-1)
        counted = labels != head.ignore_index
        if head.class_weight is None:
            return counted.sum().to(self._wide)
        return (inputs[head.class_weight][labels.where(counted, 0)].to(self._wide) * counted).sum()

    def _pieces(self, features: Tensor) -> Iterator[tuple[slice, Any]]:
        """Each tile's place among the labels, and its rows among the features."""
        picked = None
        if self._head.selections:
            picked = torch.arange(features.shape[:-1].numel(), device=features.device).view(
                *features.shape[:-1], 1
            )
            for selection in self._head.selections:
                picked = picked[selection]
            picked = picked.reshape(-1)
        for start in range(0, self._rows, self._size):
            place = slice(start, min(start + self._size, self._rows))
            yield place, place if picked is None else picked[place]

    def _sweep(self, inputs: Sequence[Any], tangents: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Each row's loss, and with `tangents`, one for each row, the gradients."""
        head = self._head
        features, labels = inputs[head.features], inputs[head.labels].reshape(-1).contiguous()
        flat = features.reshape(-1, features.shape[-1])
        weight = inputs[head.weight].to(self._dtype)
        weight = weight.t() if head.transposed else weight
        bias = None if head.bias is None else inputs[head.bias].to(self._dtype)
        others = [] if head.class_weight is None else [inputs[head.class_weight]]
        losses = features.new_empty(self._rows, dtype=self._loss.dtype)
        sums: dict[int | None, Tensor] = {
            p: features.new_zeros(features.shape)
            if p == head.features
            else torch.zeros_like(inputs[p], dtype=self._wide)
            for p in (self._wanted if tangents is not None else ())
        }
        for place, rows in self._pieces(features):
            part = flat[rows].to(self._dtype)
            variant = self._tiles[len(part)][0 if tangents is None else -1]
            given: list[Any] = [torch.nn.functional.linear(part, weight, bias), labels[place], *others]
            again = [
                tensor if position in variant.inputs_read and tangents is not None else None
                for position, tensor in enumerate(given)
            ]
            (losses[place],), _, saved = variant.forward(given)
            if tangents is not None:
                (slope,) = variant.backward(again, saved, [tangents[place].contiguous()])
                assert slope is not None
                self._add_gradients(sums, slope, part, weight, rows)
                del slope
        return losses, list(sums.values())

    def _add_gradients(
        self, sums: dict[int | None, Tensor], slope: Tensor, part: Tensor, weight: Tensor, rows: Any
    ) -> None:
        head = self._head
        if head.features in sums:
            total = sums[head.features]
            total.view(-1, total.shape[-1])[rows] = (slope @ weight).to(total.dtype)
        if head.weight in sums:
            _accumulate(sums[head.weight].t() if head.transposed else sums[head.weight], slope.t(), part)
        if head.bias in sums:
            sums[head.bias] += slope.sum(0, dtype=self._wide)

    def _spread(self, tangent: Tensor, inputs: Sequence[Any]) -> Tensor:
        return (tangent / self._denominator(inputs)).to(self._loss.dtype).reshape(-1).expand(self._rows)

    def forward(self, inputs: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor], list[Tensor]]:
        one = inputs[self._head.features].new_ones((), dtype=self._wide)
        losses, gradients = self._sweep(inputs, self._spread(one, inputs) if self._early else None)
        if self._head.reduction == "none":
            return [losses.view(self._loss.shape)], (), []
        return (
            [(losses.sum(dtype=self._wide) / self._denominator(inputs)).to(self._loss.dtype)],
            (),
            gradients,
        )

    def backward(
        self, inputs: list[Tensor | None], saved: list[Tensor], tangents: list[Tensor | None]
    ) -> Sequence[Tensor | None]:
        (tangent,) = tangents
        assert tangent is not None
        if self._early:
            gradients = [gradient.mul_(tangent) for gradient in saved]
        else:
            gradients = self._sweep(inputs, self._spread(tangent, inputs))[1]
        return [
            gradient.to(self._specs[p].dtype) for p, gradient in zip(self._wanted, gradients, strict=True)
        ]
