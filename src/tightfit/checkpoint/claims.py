"""Keep a save and a removal from changing one folder at once, on any storage.

Each first puts a claim in the folder, which is an empty file, and then lists the folder. Of two that
overlap, at least one therefore sees the other. A removal that sees a save gives up, and a save that sees
a removal waits for it.

A claim is locked while its process lives, so one from this machine that is not locked was left by a kill.
Many cluster file systems keep each machine's locks private, and an object store has none. So any other claim
holds until it expires by the store's own clock.
"""

import errno
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from xxhash import xxh32_hexdigest

from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.folders import Folder
from tightfit.checkpoint.local import second_writer

CLAIM = re.compile(r"tightfit-[0-9a-f]{16}\.(?P<purpose>saving|removing)")

_EXPIRY_SECONDS = {"saving": 24 * 3600, "removing": 60}
_POLL_SECONDS = 0.01
_ATTEMPTS = 100


@dataclass(frozen=True)
class Claim:
    """One save's or removal's exclusive right to change a folder."""

    name: str
    sizes: dict[str, int]  # of the folder's files, once nobody else could change them
    made_at: float  # by time.monotonic

    @property
    def has_time_to_remove(self) -> bool:
        """After a stall, a waiting save may be about to take a removal's claim for expired."""
        return time.monotonic() - self.made_at < _EXPIRY_SECONDS["removing"] / 2


@contextmanager
def saving(folder: Folder) -> Iterator[Claim]:
    """Make `folder` and claim it for a save. Raise if another save is known to be running there."""
    # A removal may take the folder away while it is empty, or the claim before it is locked.
    for attempts_left in reversed(range(_ATTEMPTS)):
        with ExitStack() as stack:
            name, made_at = _new_name("saving"), time.monotonic()
            try:
                folder.make()
                stack.enter_context(folder.locked())
                stack.enter_context(folder.hold(name))
            except (FileNotFoundError, FileExistsError):
                if attempts_left:
                    continue
                raise
            if name in (sizes := _once_alone(folder, name, made_at)):
                yield Claim(name, sizes, made_at)
                return
    raise CheckpointError(f"cannot write to {folder}: a new file there does not show in its listing")


@contextmanager
def removing(folder: Folder) -> Iterator[Claim | None]:
    """Claim `folder` for a removal. Give None if it is gone, or if a save may be running there."""
    with ExitStack() as stack:
        for _ in range(_ATTEMPTS):
            name, made_at = _new_name("removing"), time.monotonic()
            try:
                stack.enter_context(folder.hold(name))
            except FileNotFoundError:
                break
            except OSError as error:
                # Removing must work on a full disk, where no save can put a claim either.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                name = ""
            sizes = folder.sizes()
            if name and name not in sizes:
                continue
            standing = [
                purpose
                for other, purpose in _others(sizes, name)
                if not _remove_if_dead(folder, other, purpose, name, made_at)
            ]
            if "saving" in standing:
                break
            # Listed again: a save whose claim is gone may have committed since.
            yield Claim(name, folder.sizes(), made_at)
            return
        yield None


def _once_alone(folder: Folder, name: str, made_at: float) -> dict[str, int]:
    """Wait until the save's claim `name` is the only one, and return the folder's listing."""
    while True:
        sizes = folder.sizes()
        if name not in sizes or not (others := _others(sizes, name)):
            return sizes
        for other, purpose in others:
            if purpose == "saving":
                gone = folder.remove_unless_held(other)
                if gone is False:
                    raise second_writer(folder)
                if gone is None:
                    # A restarted job cannot wait a day. If that save is alive, it now refuses to commit.
                    folder.remove(other)
            elif not _remove_if_dead(folder, other, purpose, name, made_at):
                if time.monotonic() - made_at > 2 * _EXPIRY_SECONDS[purpose]:
                    raise CheckpointError(f"cannot write to {folder}: a process that prunes it has stalled")
                time.sleep(_POLL_SECONDS * (50 if folder.is_remote else 1))


def _remove_if_dead(folder: Folder, other: str, purpose: str, name: str, made_at: float) -> bool:
    """Judge the claim `other`, as the holder of the claim `name`, and return whether it is gone."""
    is_from_here = other.startswith(f"tightfit-{_machine()}")
    if is_from_here and (gone := folder.remove_unless_held(other)) is not None:
        return gone
    age = time.monotonic() - made_at
    with suppress(Exception):  # without the store's times, only the wait so far is certain
        age += max(0, folder.modified_ns(name) - folder.modified_ns(other)) / 1e9
    if age <= _EXPIRY_SECONDS[purpose] or folder.remove_unless_held(other) is False:
        return False
    folder.remove(other)
    return True


def _others(sizes: dict[str, int], name: str) -> list[tuple[str, str]]:
    return [
        (other, match["purpose"]) for other in sizes if other != name and (match := CLAIM.fullmatch(other))
    ]


def _new_name(purpose: str) -> str:
    return f"tightfit-{_machine()}{secrets.token_hex(4)}.{purpose}"


@cache
def _machine() -> str:
    """Name the running kernel, which holds the locks. Containers on different machines may share a name."""
    try:
        return xxh32_hexdigest(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    except OSError:
        return xxh32_hexdigest(socket.gethostname().encode())
