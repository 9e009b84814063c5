"""Replace a folder's checkpoint so that a crash at any moment leaves the old one or the new.

1. Data goes to files with fresh names, each synced. The old manifest names none of them.
2. The new manifest is synced under a temporary name, then renamed over the old. That is the commit.
   On an object store, the commit is the upload of the manifest under its real name.
3. Only then are the old files removed.

Any of our files that the manifest does not name is debris, and the next save removes it.
"""

import secrets
import time
import warnings
from collections.abc import Iterable

from tightfit.checkpoint.claims import Claim
from tightfit.checkpoint.errors import CheckpointError, failing_as, refuse_if
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.manifest import MANIFEST, OUR_FILE, Manifest, read_manifest, serialize, size_faults

_newest_seen_ns = 0


def observe(committed_ns: int) -> None:
    """Order later saves after this time, even if a job resumes on a machine whose clock is behind."""
    global _newest_seen_ns
    _newest_seen_ns = max(_newest_seen_ns, min(committed_ns, 2**63 - 2**32))


def now_ns() -> int:
    observe(max(time.time_ns(), _newest_seen_ns + 1))
    return _newest_seen_ns


def new_id() -> str:
    return f"{now_ns():016x}{secrets.token_hex(4)}"


def data_file_name(save_id: str, rank: int, number: int) -> str:
    return f"tightfit-{save_id}-r{rank:05}-{number:05}.safetensors"


def ids_of(names: Iterable[str]) -> dict[str, str]:
    """Return, for each of `names` that a save wrote, the id of that save."""
    return {name: match["id"] for name in names if (match := OUR_FILE.fullmatch(name))}


def start_ns(save_id: str) -> int:
    return int(save_id[:16], 16)


def clear_debris(folder: Folder, sizes: dict[str, int]) -> None:
    """Remove what unfinished saves left, which may be the very space that this one needs."""
    debris = set(ids_of(sizes))
    if MANIFEST in sizes:
        try:
            debris -= {file.name for file in read_manifest(folder, sizes).files}
        except CheckpointError:
            # Which files it needs is unknown, so all of them stay until the commit.
            return
    if debris:
        # A killed save may have renamed its manifest without making that durable.
        folder.sync()
    for name in debris:
        folder.remove(name)


def stage(folder: Folder, manifest: Manifest, claim: Claim) -> bytes:
    """Do everything that comes before the commit and can fail, and return the manifest's bytes."""
    sizes = folder.sizes()
    taken = [] if claim.name in sizes else [f"another process has taken over {folder}"]
    refuse_if(
        taken + size_faults(folder, manifest.files, sizes),
        "nothing was committed; every rank must see the same folder, and no other job may write to it",
    )
    data = serialize(manifest)
    if folder.can_rename:
        with failing_as(f"cannot write {folder}/{MANIFEST}"):
            with folder.create(_staged_name(manifest), len(data)) as write:
                write(data)
            folder.sync()
    return data


def publish(folder: Folder, manifest: Manifest, data: bytes, claim: Claim) -> None:
    """Commit the staged manifest, and remove the checkpoint that it replaces."""
    with failing_as(f"cannot commit {folder}/{MANIFEST}, which is either the old one or the new"):
        folder.install(_staged_name(manifest), MANIFEST, data)
        folder.sync()
    try:
        with failing_as("cannot remove the old files"):
            # Files that are newer than the claim belong to a save that began after this one.
            for name in ids_of(claim.sizes.keys() & folder.sizes().keys()):
                folder.remove(name)
    except CheckpointError as error:
        warnings.warn(f"{folder} is saved, but {error}; the next save will try again", stacklevel=2)


def abandon(folder: Folder, save_id: str) -> None:
    """Remove the files of a save that never reached `publish`."""
    for name, owner in ids_of(folder.sizes()).items():
        if owner == save_id:
            folder.remove(name)


def _staged_name(manifest: Manifest) -> str:
    return f"tightfit-{manifest.id}.tmp"
