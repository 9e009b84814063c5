"""`tightfit checkpoint inspect | verify | reshard | export`."""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import torch
from tqdm import tqdm

from tightfit.checkpoint import convert
from tightfit.checkpoint.dtypes import short_name
from tightfit.checkpoint.errors import CheckpointError, refuse_if
from tightfit.checkpoint.export import Export
from tightfit.checkpoint.folders import folder_at
from tightfit.checkpoint.manifest import Manifest
from tightfit.checkpoint.policies import ByRank, MaxShardSize
from tightfit.checkpoint.reader import CheckpointReader
from tightfit.checkpoint.tree import PerRank, Stateful, TensorRef, markers
from tightfit.device.sizes import format_size, parse_size

_MOST_ENTRIES = 50


def add_to(commands: Any) -> None:
    parser = commands.add_parser("checkpoint", help="inspect, verify, reshard or export a checkpoint")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        added = actions.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        added.add_argument("path", help="the checkpoint's folder or URL")
        added.set_defaults(run=run)
        return added

    action(inspect).add_argument("--tensors", action="store_true", help="list every tensor and file too")
    action(verify)
    resharding = action(reshard)
    resharding.add_argument("destination", help="a folder or URL with no checkpoint, or this one's own")
    resharding.add_argument("--max-shard-size", type=_size, metavar="SIZE", help="default: one file")
    exporting = action(export)
    exporting.add_argument("destination", help="a folder or URL that has no weights yet")
    exporting.add_argument("--key", help="which model, where the checkpoint has several")
    exporting.add_argument("--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="default: 5GB")
    exporting.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved")


def inspect(options: argparse.Namespace) -> None:
    """Show what a checkpoint holds, from its manifest alone."""
    manifest = CheckpointReader(folder_at(options.path)).manifest
    committed = datetime.fromtimestamp(manifest.committed_ns / 1e9, UTC)
    _table(
        [
            ("committed", f"{committed:%Y-%m-%d %H:%M:%S} UTC"),
            ("ranks", str(manifest.ranks)),
            ("policy", manifest.policy),
            ("files", f"{len(manifest.files)}, {format_size(sum(file.nbytes for file in manifest.files))}"),
        ]
    )
    entries = list(manifest.state.items())
    print()
    _table([(str(name), _summary(manifest, node)) for name, node in entries[:_MOST_ENTRIES]])
    if len(entries) > _MOST_ENTRIES:
        print(f"and {len(entries) - _MOST_ENTRIES} more entries")
    if options.tensors:
        pieces = Counter(stored.piece.key for file in manifest.files for stored in file.pieces)
        print()
        _table(
            [
                (key, _summary(manifest, TensorRef(key)), _count(pieces[key], "piece"))
                for key in manifest.tensors
            ]
        )
        print()
        _table([(f.name, format_size(f.nbytes), _count(len(f.pieces), "piece")) for f in manifest.files])


def verify(options: argparse.Namespace) -> None:
    """Check every byte against its checksum, and name every damaged file."""
    reader = CheckpointReader(folder_at(options.path))
    files, faults = reader.manifest.files, []
    with _bar("verify", _tensor_bytes(reader.manifest)) as bar:
        for file in files:
            try:
                reader.verify(file, bar.update)
            except CheckpointError as error:
                faults.append(str(error))
    refuse_if(faults, f"{len(faults)} of {_count(len(files), 'data file')} failed")
    size = format_size(_tensor_bytes(reader.manifest))
    print(f"{reader.folder} is intact: {_count(len(files), 'data file')}, {size}")


def reshard(options: argparse.Namespace) -> None:
    """Rewrite a checkpoint in one file, or in files of a given size."""
    reader, destination = CheckpointReader(folder_at(options.path)), folder_at(options.destination)
    policy = MaxShardSize(options.max_shard_size) if options.max_shard_size else ByRank()
    with _bar("reshard", _tensor_bytes(reader.manifest)) as bar:
        convert.reshard(reader, destination, policy, bar.update)
    print(f"wrote {destination}")


def export(options: argparse.Namespace) -> None:
    """Write one model, or its PEFT adapters, as the files that from_pretrained loads."""
    dtype = getattr(torch, options.dtype) if options.dtype else None
    job = Export(CheckpointReader(folder_at(options.path)), options.key, dtype)
    destination = folder_at(options.destination)
    with _bar("export", sum(piece.nbytes for piece in job.pieces)) as bar:
        job.write(destination, options.max_shard_size, bar.update)
    note = "" if job.has_config else ", with no config.json: it was not saved as a transformers model"
    print(f"wrote {_count(len(job.pieces), 'tensor')} to {destination}{note}")


def _size(text: str) -> int:
    try:
        return parse_size(text, "size")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _bar(name: str, total: int) -> tqdm:
    return tqdm(desc=name, total=total, unit="B", unit_scale=True, unit_divisor=1024, disable=None)


def _tensor_bytes(manifest: Manifest) -> int:
    return sum(info.nbytes for info in manifest.tensors.values())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _summary(manifest: Manifest, node: Any) -> str:
    if isinstance(node, TensorRef):
        info = manifest.tensors[node.key]
        return f"{short_name(info.dtype)} {list(info.shape)}, {format_size(info.nbytes)}"
    keys = {marker.key for marker in markers(node) if isinstance(marker, TensorRef)}
    if isinstance(node, Stateful):
        kind = node.kind
    elif isinstance(node, PerRank):
        kind = "differs by rank"
    else:
        kind = type(node).__name__ if next(markers(node), None) else f"{node!r:.80}"
    size = format_size(sum(manifest.tensors[key].nbytes for key in keys))
    return f"{kind}, {_count(len(keys), 'tensor')}, {size}" if keys else kind


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
