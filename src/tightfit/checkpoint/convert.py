"""Rewrite a checkpoint in other files, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.manifest import MANIFEST, DataFile, Manifest
from tightfit.checkpoint.pieces import Piece, whole
from tightfit.checkpoint.policies import Policy, apply_policy, description_of
from tightfit.checkpoint.reader import CheckpointReader
from tightfit.checkpoint.team import RankGroup
from tightfit.checkpoint.writer import write_checkpoint

Progress = Callable[[int], object]


def reshard(reader: CheckpointReader, folder: Folder, policy: Policy, progress: Progress) -> None:
    """Save the reader's checkpoint again under `policy`. `folder` may be the one that it is in."""
    reader.check_files()
    if folder.identity != reader.folder.identity and MANIFEST in folder.sizes():
        raise CheckpointError(f"{folder} already holds a checkpoint; remove it or give another destination")
    old = reader.manifest
    pieces = [Piece(key, t.dtype, t.shape, *whole(t.shape)) for key, t in old.tensors.items() if t.nbytes]

    def manifest_of(save_id: str, files: list[DataFile]) -> Manifest:
        # The commit time stays: an old step must not become the latest by being rearranged.
        return replace(old, id=save_id, policy=description_of(policy), files=files)

    files = apply_policy(policy, pieces)
    write_checkpoint(RankGroup(), folder, files, lambda p: counted(reader.stream(p), progress), manifest_of)


def counted(views: Iterable[memoryview], progress: Progress) -> Iterator[memoryview]:
    for view in views:
        yield view
        progress(len(view))
