"""Find the newest checkpoint in a folder of them, and remove old ones."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tightfit.checkpoint import background as pending
from tightfit.checkpoint import commit
from tightfit.checkpoint.errors import CheckpointError, failing_as
from tightfit.checkpoint.folders import Folder, Location, folder_at
from tightfit.checkpoint.manifest import MANIFEST, read_commit_time, read_manifest, size_faults


@dataclass(frozen=True)
class _Entry:
    folder: Folder
    committed_ns: int
    sizes: dict[str, int]


def latest(folder: Location) -> Path | str | None:
    """Return the most recently committed checkpoint directly inside `folder`, or None.

    A local folder gives a `Path`, and a URL a `str`. Unfinished saves are passed over. Damaged
    checkpoints are not, so that `load` reports them and a job never goes back in time unnoticed.
    """
    parent = folder_at(folder)
    entries, _ = _survey(parent)
    if not entries and MANIFEST in parent.sizes():
        # None would have the job start afresh, and then save over it.
        raise CheckpointError(
            f"latest: {parent} is itself a checkpoint, not a folder of them; pass it to load as it is"
        )
    return entries[0].folder.location if entries else None


def prune(folder: Location, keep: int) -> None:
    """Remove all but the `keep` most recently committed checkpoints directly inside `folder`.

    Only tightfit's own files are removed, and then the folders that this leaves empty. A checkpoint
    with an unreadable manifest or a missing file does not count toward `keep`. One rank or all may
    call it, and it does not disturb a save in progress.
    """
    if type(keep) is not int or keep < 1:
        raise ValueError(f"prune: keep must be an int of at least 1, not {keep!r}")
    entries, unfinished = _survey(folder_at(folder))
    kept: list[str] = []
    for entry in entries:
        with failing_as(f"cannot prune {entry.folder}"):
            if len(kept) < keep:
                kept += _id_if_whole(entry)
            elif not pending.is_writing(entry.folder.identity):
                _remove(entry)
    for child, ids in unfinished:
        # One job's saves follow each other, so one that began before a committed save is dead.
        if kept and max(ids.values()) < kept[0] and not pending.is_writing(child.identity):
            with failing_as(f"cannot prune {child}"):
                if MANIFEST not in child.sizes():
                    _remove_files(child, ids)


def committed(folder: Location) -> list[Path | str]:
    """Return the committed checkpoints directly inside `folder`, newest first."""
    return [entry.folder.location for entry in _survey(folder_at(folder))[0]]


def remove(path: Location) -> None:
    """Remove the checkpoint at `path`, if any: tightfit's own files, and the folder if that is all."""
    folder = folder_at(path)
    with failing_as(f"cannot remove {folder}"):
        _remove_checkpoint(folder, folder.sizes())


def _survey(parent: Folder) -> tuple[list[_Entry], list[tuple[Folder, dict[str, str]]]]:
    """Return the committed checkpoints, newest first, and the folders with only debris."""
    entries, unfinished = [], []
    for child in parent.children():
        sizes = child.sizes()
        if MANIFEST not in sizes:
            if ids := commit.ids_of(sizes):
                unfinished.append((child, ids))
            continue
        with failing_as(f"cannot read {child}/{MANIFEST}"):
            try:
                entries.append(_Entry(child, read_commit_time(child, sizes), sizes))
            except CheckpointError:
                with suppress(FileNotFoundError):  # another rank has just pruned it
                    entries.append(_Entry(child, child.modified_ns(MANIFEST), sizes))
    entries.sort(key=lambda entry: (entry.committed_ns, str(entry.folder)), reverse=True)
    return entries, unfinished


def _id_if_whole(entry: _Entry) -> list[str]:
    try:
        sizes = entry.folder.sizes()
        manifest = read_manifest(entry.folder, sizes)
        for fault in size_faults(entry.folder, manifest.files, sizes):
            raise CheckpointError(fault)
    except CheckpointError as error:
        if MANIFEST in entry.folder.sizes():  # otherwise a rank that saw a newer commit has pruned it
            warnings.warn(f"prune leaves {entry.folder} alone and does not count it: {error}", stacklevel=3)
        return []
    return [manifest.id]


def _remove(entry: _Entry) -> None:
    folder = entry.folder
    try:
        if read_commit_time(folder, entry.sizes) != entry.committed_ns:
            return  # saved again since the survey
    except CheckpointError as error:
        if MANIFEST in folder.sizes():
            warnings.warn(f"prune leaves {folder} alone: {error}", stacklevel=3)
        return
    _remove_checkpoint(folder, entry.sizes)


def _remove_checkpoint(folder: Folder, names: Iterable[str]) -> None:
    # The manifest goes first, so that a kill leaves debris and never a checkpoint with holes.
    folder.remove(MANIFEST)
    with suppress(FileNotFoundError):
        folder.sync()
    _remove_files(folder, commit.ids_of(names))


def _remove_files(folder: Folder, names: Iterable[str]) -> None:
    for name in names:
        folder.remove(name)
    folder.remove_if_empty()
