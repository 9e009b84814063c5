"""Read boxes of stored tensors into memory, checking every block that is touched and no other."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from tightfit.checkpoint.errors import CheckpointError, failing_as, refuse_if
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.local import ReadInto
from tightfit.checkpoint.manifest import (
    BLOCK_BYTES,
    CHECKSUM_DIGITS,
    DataFile,
    StoredPiece,
    read_manifest,
    size_faults,
)
from tightfit.checkpoint.pieces import Box, Piece, chunks, intersection, part_of, span_of, strides_of
from tightfit.checkpoint.shares import CHUNK_BYTES, SCRATCH_BYTES
from tightfit.device.backends import HOST
from tightfit.device.buffers import borrowed
from tightfit.device.snapshot import bytes_of, copy_values, is_flat_on_host, settle

_BATCH_BYTES = 2 * CHUNK_BYTES
_THREADS = 4
_THREADED_READ_BYTES = 1 << 16  # under this, threads only fight over the interpreter's lock
_INDEXED_PIECES = 32


@dataclass(frozen=True, slots=True)
class Request:
    """Fill `target` with this box of the stored tensor `key`."""

    key: str
    box: Box
    target: torch.Tensor


@dataclass(frozen=True, slots=True)
class _Read:
    """Bytes `start` to `stop` of a piece. With no target they are only checked."""

    stored: StoredPiece
    start: int
    stop: int
    target: torch.Tensor | None = None
    target_byte: int | None = None  # where they go as they are; None if they need copying by strides

    @property
    def blocks(self) -> tuple[int, int]:
        """The span of the whole blocks around these bytes."""
        stop = self.stop + -self.stop % BLOCK_BYTES
        return self.start - self.start % BLOCK_BYTES, min(stop, self.stored.piece.nbytes)


@dataclass(slots=True)
class _Batch:
    """Neighbouring reads of one file: one request to a server."""

    file: str
    start: int
    stop: int
    reads: list[_Read]


class CheckpointReader:
    """Reads any part of a checkpoint's tensors, and verifies the bytes that it reads."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._sizes = folder.sizes()
        self.manifest = read_manifest(folder, self._sizes)
        self._pieces: dict[str, list[StoredPiece]] = defaultdict(list)
        for file in self.manifest.files:
            for stored in file.pieces:
                self._pieces[stored.piece.key].append(stored)
        self._bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """Check every file's length, and the headers of this rank's share of the files."""
        faults = size_faults(self.folder, self.manifest.files, self._sizes)
        refuse_if(faults, "the checkpoint is damaged")
        self._for_each(self._check_header, self.manifest.files[rank::ranks], small=True)

    def verify(self, file: DataFile, progress: Callable[[int], object]) -> None:
        """Check every byte of one file."""
        for fault in size_faults(self.folder, [file], self._sizes):
            raise CheckpointError(fault)
        self._check_header(file)
        reads = [_Read(stored, *span) for stored in file.pieces for span in _spans(0, stored.piece.nbytes)]
        self._run(reads, progress)

    def fill(self, requests: Sequence[Request]) -> None:
        targets = [request.target for request in requests]
        settle(targets)
        # Bytes that arrive by address are invisible to autograd's check for stale saved tensors.
        torch.autograd.graph.increment_version(targets)
        self._run([read for request in requests for read in self._reads(request)])

    def stream(self, piece: Piece) -> Iterator[memoryview]:
        """Yield any box of a stored tensor in row-major order, converted to the piece's dtype."""
        for box in chunks((piece.offset, piece.shape), _BATCH_BYTES // piece.dtype.itemsize):
            part = torch.empty(box[1], dtype=piece.dtype, device="cpu")
            self._run(list(self._reads(Request(piece.key, box, part))))
            yield bytes_of(part)

    def _check_header(self, file: DataFile) -> None:
        where = f"{self.folder}/{file.name}"
        with failing_as(f"cannot read {where}"):
            header = self.folder.read(file.name, file.header_bytes)
        if xxh3_64_hexdigest(header) != file.header_checksum:
            raise CheckpointError(f"{where} is damaged: its header does not match its checksum")

    def _near(self, key: str, box: Box) -> list[StoredPiece]:
        pieces = self._pieces[key]
        if len(pieces) < _INDEXED_PIECES:
            return pieces
        if key not in self._bounds:
            starts = np.array([stored.piece.offset for stored in pieces])
            self._bounds[key] = starts, starts + np.array([stored.piece.shape for stored in pieces])
        starts, stops = self._bounds[key]
        touching = ((starts < np.add(*box)) & (stops > box[0])).all(axis=1)
        return [pieces[index] for index in np.flatnonzero(touching)]

    def _reads(self, request: Request) -> Iterator[_Read]:
        for stored in self._near(request.key, request.box):
            piece = stored.piece
            if (region := intersection((piece.offset, piece.shape), request.box)) is None:
                continue
            target = part_of(request.target, request.box[0], region)
            start, stop = _byte_span(piece, region)
            if target.dtype == piece.dtype and target.nbytes == stop - start and is_flat_on_host(target):
                for first, last in _spans(start, stop):
                    yield _Read(stored, first, last, target, first - start)
            else:
                for box in chunks(region, CHUNK_BYTES // piece.dtype.itemsize, strides_of(piece.shape)):
                    yield _Read(stored, *_byte_span(piece, box), part_of(target, region[0], box))

    def _run(self, reads: list[_Read], progress: Callable[[int], object] | None = None) -> None:
        def run_batch(batch: _Batch) -> None:
            with (
                torch.inference_mode(),  # the one mode in which every kind of tensor may be written
                failing_as(f"cannot read {self.folder}/{batch.file}"),
                self.folder.window(batch.file, batch.start, batch.stop) as read_into,
            ):
                for read in batch.reads:
                    self._deliver(read, read_into)
            if progress is not None:
                progress(batch.stop - batch.start)

        small = sum(read.stop - read.start for read in reads) < _THREADED_READ_BYTES * len(reads)
        self._for_each(run_batch, _batches(reads), small)

    def _for_each(self, action: Callable[..., None], items: Sequence[object], small: bool = False) -> None:
        # Threads hide a server's latency whatever the sizes and however few the cores.
        threads = _THREADS if self.folder.is_remote else 1 if small else min(_THREADS, os.cpu_count() or 1)
        if threads == 1 or len(items) < 2:
            for item in items:
                action(item)
            return
        with ThreadPoolExecutor(threads, "tightfit-read") as pool:
            list(pool.map(action, items))

    def _deliver(self, read: _Read, read_into: ReadInto) -> None:
        first, last = read.blocks
        target, at = read.target, read.target_byte
        if target is not None and at is not None and (first, last) == (read.start, read.stop):
            self._read_blocks(read.stored, first, bytes_of(target)[at : at + last - first], read_into)
            return
        with borrowed(SCRATCH_BYTES, HOST if target is None else target.device) as scratch:
            self._read_blocks(read.stored, first, bytes_of(scratch)[: last - first], read_into)
            wanted = scratch[read.start - first : read.stop - first]
            if target is not None and at is not None:
                bytes_of(target)[at : at + len(wanted)] = bytes_of(wanted)
            elif target is not None:
                piece = read.stored.piece
                copy_values(
                    target, wanted.view(piece.dtype).as_strided(target.shape, strides_of(piece.shape))
                )

    def _read_blocks(self, stored: StoredPiece, first: int, buffer: memoryview, read_into: ReadInto) -> None:
        # One block at a time, so that it is hashed while still in the processor's cache.
        for at in range(0, len(buffer), BLOCK_BYTES):
            block = buffer[at : at + BLOCK_BYTES]
            position = stored.start_byte + first + at
            digit = (first + at) // BLOCK_BYTES * CHECKSUM_DIGITS
            complete = read_into(block, position) == len(block)
            if not complete or xxh3_64_hexdigest(block) != stored.checksums[digit : digit + CHECKSUM_DIGITS]:
                raise CheckpointError(
                    f"{self.folder}/{stored.file} is damaged: bytes {position} to {position + len(block)}, "
                    f"in {stored.piece}, do not match their checksum"
                )


def _byte_span(piece: Piece, box: Box) -> tuple[int, int]:
    """Return where in the piece's bytes `box` starts and ends."""
    width = piece.dtype.itemsize
    if box[1] == piece.shape:
        return 0, prod(piece.shape) * width
    strides = strides_of(piece.shape)
    start = sum((a - b) * stride for a, b, stride in zip(box[0], piece.offset, strides, strict=True))
    return start * width, (start + span_of(box[1], strides)) * width


def _spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut a range at multiples of CHUNK_BYTES, so that only its two ends can fall inside a block."""
    while start < stop:
        yield start, (start := min(stop, start - start % CHUNK_BYTES + CHUNK_BYTES))


def _batches(reads: Iterable[_Read]) -> list[_Batch]:
    batches: list[_Batch] = []
    for read in sorted(reads, key=lambda read: (read.stored.file, read.stored.start_byte + read.start)):
        first, last = read.blocks
        start, stop = read.stored.start_byte + first, read.stored.start_byte + last
        batch = batches[-1] if batches else None
        if (
            batch
            and batch.file == read.stored.file
            and start <= batch.stop
            and stop - batch.start <= _BATCH_BYTES
        ):
            batch.stop = max(batch.stop, stop)
            batch.reads.append(read)
        else:
            batches.append(_Batch(read.stored.file, start, stop, [read]))
    return batches
