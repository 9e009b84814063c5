"""Tell what the folders inside one parent hold, and in which order their checkpoints were committed."""

import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from tightfit.checkpoint import claims, commit
from tightfit.checkpoint.errors import CheckpointError, StorageError
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.manifest import MANIFEST, OUR_FILE, peek_commit_time, read_commit_time

Result = TypeVar("Result")

_PAUSES_SECONDS = (0, 0.05, 0.2)  # before each attempt to read
_REQUESTS_AT_ONCE = 16
_UNKNOWN_NS = 2**64  # after every commit


@dataclass(frozen=True)
class Entry:
    """One folder. With `failure`, the storage did not tell what it holds."""

    folder: Folder
    sizes: dict[str, int]
    committed_ns: int | None = None  # None if nothing is committed
    damage: CheckpointError | None = None  # of the manifest, whose time is then that of its newest file's id
    failure: CheckpointError | None = None


def has_our_files(names: Iterable[str]) -> bool:
    return any(name == MANIFEST or OUR_FILE.fullmatch(name) or claims.CLAIM.fullmatch(name) for name in names)


def look_at(folder: Folder) -> Entry:
    """A fault is believed only if it stays: the storage may falter, or a prune get there first."""
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            sizes = folder.sizes()
        except CheckpointError as error:
            entry = Entry(folder, {}, failure=error)
            continue
        try:
            return Entry(folder, sizes, read_commit_time(folder, sizes) if MANIFEST in sizes else None)
        except StorageError as error:
            entry = Entry(folder, sizes, failure=error)
        except CheckpointError as error:
            # The files' names carry the saver's clock. Their times change with every copy.
            began = max(map(commit.start_ns, commit.ids_of(sizes).values()), default=_UNKNOWN_NS)
            entry = Entry(folder, sizes, began, damage=error)
    return entry


def entries_in(parent: Folder) -> list[Entry]:
    """Return the folders directly inside `parent`: the committed ones first, from newest to oldest."""
    entries = _for_children(parent, look_at)
    return sorted(entries, key=lambda entry: (entry.committed_ns or 0, str(entry.folder)), reverse=True)


def observe_commits_beside(folder: Folder) -> None:
    """Order the next save after its neighbours, even those from a machine whose clock was ahead."""
    now_ns = commit.now_ns()

    def look_if_ahead(child: Folder) -> Entry | None:
        try:
            if (peek_commit_time(child) or now_ns) < now_ns:
                return None
        except (FileNotFoundError, PermissionError):  # no checkpoint, or none that `latest` would take
            return None
        except Exception:  # `look_at` tries again, and describes the fault
            pass
        return look_at(child)

    entries: list[Entry | None] = []
    # Who may not list the parent cannot call `latest` or `prune` on it either.
    with suppress(CheckpointError):
        if (parent := folder.parent()) is not None:
            entries = _for_children(parent, look_if_ahead)
    for entry in filter(None, entries):
        if entry.failure:
            warnings.warn(
                f"{folder} is ordered by this machine's clock alone, since {entry.failure}", stacklevel=2
            )
        elif entry.committed_ns not in (None, _UNKNOWN_NS):
            commit.observe(entry.committed_ns or 0)


def _for_children(parent: Folder, action: Callable[[Folder], Result]) -> list[Result]:
    if not parent.is_remote:
        return [action(child) for child in parent.children()]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "tightfit-list") as pool:
        return list(pool.map(action, parent.children()))
