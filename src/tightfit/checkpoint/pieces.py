"""Pieces, which are boxes of global tensors, and the arithmetic of boxes."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from operator import index

import torch
from xxhash import xxh3_64_intdigest

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # offset, shape


@dataclass(frozen=True, slots=True, repr=False)
class Piece:
    """The elements of the tensor `key` from `offset` to `offset + shape` along each axis."""

    key: str
    dtype: torch.dtype
    global_shape: Shape
    offset: Shape
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def split(self, axis: int, at: int) -> tuple["Piece", "Piece"]:
        """Return this piece's first `at` indices along `axis`, and the rest."""
        axis, at = index(axis), index(at)
        if not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"Piece.split: {self} has no axis {axis}")
        axis %= len(self.shape)
        length = self.shape[axis]
        if not 0 < at < length:
            raise ValueError(f"Piece.split: at={at} leaves an empty side; axis {axis} of {self} has {length}")
        box = self.offset, self.shape
        return (
            reboxed(self, narrowed(box, axis, 0, at)),
            reboxed(self, narrowed(box, axis, at, length - at)),
        )

    def __repr__(self) -> str:
        spans = (f"{start}:{start + size}" for start, size in zip(self.offset, self.shape, strict=False))
        return f"{self.key}[{', '.join(spans)}]"


def reboxed(piece: Piece, box: Box) -> Piece:
    return Piece(piece.key, piece.dtype, piece.global_shape, *box)


def whole(shape: Shape) -> Box:
    return (0,) * len(shape), shape


def narrowed(box: Box, axis: int, start: int, length: int) -> Box:
    offset, shape = box
    return (
        (*offset[:axis], offset[axis] + start, *offset[axis + 1 :]),
        (*shape[:axis], length, *shape[axis + 1 :]),
    )


def intersection(first: Box, second: Box) -> Box | None:
    if first == second:
        return first
    offset = tuple(map(max, first[0], second[0]))
    shape = tuple(
        min(a + m, b + n) - start for a, m, b, n, start in zip(*first, *second, offset, strict=True)
    )
    return (offset, shape) if min(shape) > 0 else None


def contains(outer: Box, inner: Box) -> bool:
    return intersection(outer, inner) == inner


def part_of(tensor: torch.Tensor, origin: Shape, box: Box) -> torch.Tensor:
    """Return the view of `box` in `tensor`, whose first element is at `origin`."""
    if tensor.shape == box[1]:
        return tensor
    return tensor[tuple(slice(a - o, a - o + n) for o, a, n in zip(origin, *box, strict=True))]


def strides_of(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_boxes(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the boxes that hold elements `start` to `stop` of `box` in row-major order.

    There are fewer than two for each axis, and each is a contiguous run of those elements.
    """
    offset, shape = box
    if start == 0 and stop == prod(shape) > 0:
        yield box
        return
    strides = strides_of(shape)
    while start < stop:
        at = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(i for i, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[axis] - at[axis], (stop - start) // strides[axis])
        yield (
            tuple(a + b for a, b in zip(offset, at, strict=True)),
            (*[1] * axis, count, *shape[axis + 1 :]),
        )
        start += count * strides[axis]


def span_of(shape: Shape, strides: Shape) -> int:
    """Return the distance in elements from a box's first element to just past its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def chunks(box: Box, most: int, strides: Shape | None = None) -> Iterator[Box]:
    """Cut `box`, in row-major order, into boxes that span at most `most` elements at `strides`."""
    shape = box[1]
    strides = strides or strides_of(shape)
    if span_of(shape, strides) <= most:
        yield box
        return
    axis = next(i for i, size in enumerate(shape) if size > 1)
    step = max(1, most // strides[axis])
    for start in range(0, shape[axis], step):
        yield from chunks(narrowed(box, axis, start, min(step, shape[axis] - start)), most, strides)


def tiling_fault(parts: Sequence[Box], wholes: Sequence[Box]) -> str | None:
    """Say how `parts` fail to hold each element of the disjoint `wholes` exactly once, if they do.

    Comparing boxes in pairs is quadratic. Instead, each axis is stretched by a random function, and
    the volumes are compared again. As polynomials in those random values they are equal only for an
    exact tiling, so a bad one passes with probability below 2**-58 (Schwartz-Zippel).
    """
    if parts == wholes:
        return None
    have, want = (sum(prod(shape) for _, shape in boxes) for boxes in (parts, wholes))
    if have != want:
        fault = "some are left out" if have < want else "some are repeated"
        return f"its pieces hold {have} elements instead of {want}: {fault}"
    seed = secrets.randbits(64)

    def stretched(axis: int, at: int) -> int:
        return xxh3_64_intdigest(b"%d %d" % (axis, at), seed)

    def volume(box: Box) -> int:
        sides = enumerate(zip(*box, strict=True))
        return prod(stretched(axis, start + size) - stretched(axis, start) for axis, (start, size) in sides)

    if sum(map(volume, parts)) != sum(map(volume, wholes)):
        return "its pieces repeat some elements and leave others out"
    return None
