"""Policies deal one rank's pieces into files. No answer is used before it has been checked."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod

from tightfit.checkpoint.errors import CheckpointError, failing_as, first_few, refuse_if
from tightfit.checkpoint.pieces import Box, Piece, contains, flat_boxes, reboxed, tiling_fault
from tightfit.device.sizes import format_size, parse_size

Policy = Callable[[list[Piece]], Sequence[Sequence[Piece]]]

MAX_FILES = 1_000_000


class ByRank:
    """One file for each rank that has something to write."""

    description = "ByRank()"

    def __call__(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        return [list(pieces)] if pieces else []


class MaxShardSize:
    """On each rank, the fewest files of at most `size` tensor bytes each.

    This is first-fit decreasing over single elements, which is optimal because each element size
    divides the larger ones (Coffman, Garey and Johnson's divisible item sizes).
    """

    def __init__(self, size: int | str) -> None:
        self._cap = parse_size(size, "MaxShardSize: size")
        self.description = f"MaxShardSize({self._cap})"

    def __call__(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        self._check_cap(pieces)
        files: list[list[Piece]] = []
        room: list[int] = []
        width = current = 0
        for piece in sorted(pieces, key=lambda piece: -piece.dtype.itemsize):
            if piece.dtype.itemsize != width:
                # Narrower elements may fit the gaps that wider ones left.
                width, current = piece.dtype.itemsize, 0
            start, count = 0, prod(piece.shape)
            while start < count:
                while current < len(files) and room[current] < width:
                    current += 1
                if current == len(files):
                    files.append([])
                    room.append(max(self._cap, width))
                stop = min(count, start + room[current] // width)
                boxes = flat_boxes((piece.offset, piece.shape), start, stop)
                files[current].extend(reboxed(piece, box) for box in boxes)
                room[current] -= (stop - start) * width
                start = stop
        return files

    def _check_cap(self, pieces: Sequence[Piece]) -> None:
        least = sum(piece.nbytes / max(self._cap, piece.dtype.itemsize) for piece in pieces)
        if least > MAX_FILES:
            raise CheckpointError(
                f"{self.description} would cut {format_size(sum(piece.nbytes for piece in pieces))} into "
                f'more than {MAX_FILES:,} files; a bare number is bytes, so give a size such as "2GB"'
            )
        if wide := list(dict.fromkeys(piece.key for piece in pieces if piece.dtype.itemsize > self._cap)):
            warnings.warn(
                f"{self.description}: one element of {first_few(wide)} is larger than the cap, "
                "so each gets a file of its own",
                stacklevel=2,
            )


def description_of(policy: Policy) -> str:
    return str(getattr(policy, "description", None) or getattr(policy, "__name__", type(policy).__name__))


def apply_policy(policy: Policy, pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Return the policy's files, once they are known to hold exactly what `pieces` hold."""
    name = description_of(policy)
    with failing_as(f"the policy {name} failed"):
        answer = policy(list(pieces))
    if not isinstance(answer, list | tuple) or not all(isinstance(file, list | tuple) for file in answer):
        raise CheckpointError(
            f"the policy {name} must return a list of lists of pieces, one list a file, not {answer!r:.80}"
        )
    files = [list(file) for file in answer if file]
    refuse_if(_faults(pieces, files), f"the policy {name} gave a wrong answer, and nothing was written")
    return files


def _faults(pieces: Sequence[Piece], files: list[list[Piece]]) -> list[str]:
    originals = {piece.key: piece for piece in pieces}
    given: dict[str, list[Box]] = defaultdict(list)
    for piece in pieces:
        given[piece.key].append((piece.offset, piece.shape))
    returned: dict[str, list[Box]] = defaultdict(list)
    faults: dict[str, str] = {}
    for piece in (piece for file in files for piece in file):
        if not isinstance(piece, Piece):
            faults[f"{piece!r:.80}"] = "is not a Piece"
        elif not isinstance(piece.key, str) or piece.key not in given:
            faults[str(piece.key)] = "is not among the tensors that this rank writes"
        elif fault := _alteration(piece, originals[piece.key], given[piece.key]):
            faults[piece.key] = fault
        else:
            returned[piece.key].append((piece.offset, piece.shape))
    for key, boxes in given.items():
        if key not in faults and (fault := tiling_fault(returned[key], boxes)):
            faults[key] = fault
    return [f"{key}: {fault}" for key, fault in faults.items()]


def _alteration(piece: Piece, original: Piece, given: list[Box]) -> str | None:
    if piece is original:
        return None
    if piece.dtype != original.dtype:
        return f"its dtype changed from {original.dtype} to {piece.dtype}"
    if piece.global_shape != original.global_shape:
        return f"its global shape changed from {original.global_shape} to {piece.global_shape}"
    box = piece.offset, piece.shape
    ndim = len(original.shape)
    if not all(type(side) is tuple and [*map(type, side)] == [int] * ndim for side in box):
        return f"offset {piece.offset} and shape {piece.shape} must be tuples of {ndim} ints"
    if min(piece.shape, default=1) < 1:
        return f"{piece} is empty"
    if not any(contains(outer, box) for outer in given):
        return f"{piece} is not inside one of the pieces that this rank was given"
    return None
