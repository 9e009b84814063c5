"""Find the newest checkpoint in a folder of them, and remove old ones."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

from tightfit.checkpoint import background as pending
from tightfit.checkpoint import claims, commit, foreign
from tightfit.checkpoint.errors import CheckpointError, failing_as, refuse_if
from tightfit.checkpoint.folders import Folder, Location, folder_at
from tightfit.checkpoint.manifest import MANIFEST, read_manifest, size_faults
from tightfit.checkpoint.neighbours import Entry, entries_in, has_our_files, look_at

_MOST_SURVEYS = 10


def latest(folder: Location) -> Path | str | None:
    """Return the most recently committed checkpoint directly inside `folder`, or None.

    A local folder gives a `Path`, and a URL a `str`. Unfinished saves are passed over. Damaged
    checkpoints are not, so that `load` reports them and a job never goes back in time unnoticed.
    For the same reason, a folder that cannot be read is a `CheckpointError`, and a newer checkpoint
    of the stock Hugging Face Trainer or of Lightning is returned too: the integrations resume from it.
    """
    parent = folder_at(folder)
    found = newest_in(parent)
    if found is None and MANIFEST in parent.sizes():
        # None would have the job start afresh, and then save over it.
        raise CheckpointError(
            f"latest: {parent} is itself a checkpoint, not a folder of them; pass it to load as it is"
        )
    return found


def newest_in(parent: Folder, named: re.Pattern[str] | None = None) -> Path | str | None:
    """Return the checkpoint to resume from. With `named`, only folders with such a name count."""
    entries = _settled_entries_in(parent, named)
    ours = next((e for e in entries if e.committed_ns is not None and not foreign.is_stock_step(e)), None)
    theirs = foreign.newer_than(ours, parent, entries, files=not named)
    return theirs or (ours.folder.location if ours else None)


def _settled_entries_in(parent: Folder, named: re.Pattern[str] | None) -> list[Entry]:
    # Another process may commit in a folder that has been looked at, and then prune one that has not.
    before = None
    for _ in range(_MOST_SURVEYS):
        entries = [entry for entry in entries_in(parent) if not named or named.fullmatch(entry.folder.name)]
        refuse_if(
            [str(entry.failure) for entry in entries if entry.failure],
            f"cannot tell which checkpoint in {parent} is the newest; try again, or pass one's path",
        )
        seen = [(entry.folder.name, entry.committed_ns) for entry in entries]
        if seen == before or all(committed_ns is not None for _, committed_ns in seen):
            break
        before = seen
    return entries


def prune(folder: Location, keep: int) -> None:
    """Remove all but the `keep` most recently committed checkpoints directly inside `folder`.

    Only tightfit's own files are removed, and then the folders that this leaves empty. A checkpoint
    with an unreadable manifest or a missing file does not count toward `keep`. One rank or all may
    call it, or another process, and it does not disturb a save in progress.
    """
    if type(keep) is not int or keep < 1:
        raise ValueError(f"prune: keep must be an int of at least 1, not {keep!r}")
    entries = [entry for entry in entries_in(folder_at(folder)) if not foreign.is_stock_step(entry)]
    for entry in beyond(keep, entries):
        remove_if_unchanged(entry)
    newest_ns = max((entry.committed_ns or 0 for entry in entries if not entry.damage), default=0)
    for entry in entries:
        ids = commit.ids_of(entry.sizes).values()
        has_debris = entry.committed_ns is None and not entry.failure and has_our_files(entry.sizes)
        # Not every writer has a claim to show: a copy from another disk has none.
        if has_debris and max(map(commit.start_ns, ids), default=0) < newest_ns:
            remove_if_unchanged(entry)


def beyond(keep: int, entries: list[Entry]) -> list[Entry]:
    """Return the checkpoints that are certain to be older than `keep` whole ones."""
    older, kept = [], 0
    for entry in entries:
        if fault := entry.failure or entry.damage or (kept < keep and fault_of(entry)):
            # A rank that saw a newer commit may have pruned it meanwhile.
            if entry.failure or look_at(entry.folder).committed_ns == entry.committed_ns:
                warnings.warn(
                    f"prune leaves {entry.folder} alone and does not count it: {fault}", stacklevel=3
                )
        elif entry.committed_ns is not None and (kept := kept + 1) > keep:
            older.append(entry)
    return older


def fault_of(entry: Entry) -> str | None:
    """Return what is wrong with a committed checkpoint's manifest, or with the lengths of its files."""
    if entry.committed_ns is None:
        return None
    try:
        sizes = entry.folder.sizes()
        return next(iter(size_faults(entry.folder, read_manifest(entry.folder, sizes).files, sizes)), None)
    except CheckpointError as error:
        return str(error)


def remove(path: Location) -> bool:
    """Remove the checkpoint at `path`, if any: tightfit's own files, and the folder if that is all.

    Return False if a checkpoint stays, because a save may be running there.
    """
    entry = look_at(folder_at(path))
    if entry.failure:
        raise CheckpointError(f"cannot remove {entry.folder}: {entry.failure}") from entry.failure
    is_clear = not has_our_files(entry.sizes) or remove_if_unchanged(entry)
    return is_clear or entry.committed_ns is None


def remove_if_unchanged(entry: Entry) -> bool:
    """Remove our files from the entry's folder, unless a save is running there or has committed since."""
    folder = entry.folder
    # The claim is rank 0's, and a network mount may be slow to show it to the other machines.
    if pending.is_writing(folder.identity):
        return False
    with failing_as(f"cannot remove {folder}"):
        with claims.removing(folder) as claim:
            if claim is None:
                return False
            now = look_at(folder)
            if now.failure or now.committed_ns not in (None, entry.committed_ns):
                return False
            if not claim.has_time_to_remove:
                warnings.warn(f"{folder} is not removed, since the storage took too long", stacklevel=3)
                return False
            # The manifest goes first, so that a kill leaves debris and never a checkpoint with holes.
            if MANIFEST in now.sizes:
                folder.remove(MANIFEST)
        with suppress(FileNotFoundError):
            folder.sync()
        # No later save uses these names, so it need not wait while they go.
        for name in commit.ids_of(claim.sizes):
            folder.remove(name)
        folder.remove_if_empty()
    return True
