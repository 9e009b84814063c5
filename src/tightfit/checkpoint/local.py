"""The few file operations that checkpoints need, on a mounted file system."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tightfit.checkpoint.errors import CheckpointError, failing_as

ReadInto = Callable[[memoryview, int], int]  # (buffer, position in the file) -> bytes read
Write = Callable[[bytes | memoryview], object]

_WRITEBACK_BYTES = 16 << 20
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EBADF)


class LocalFolder:
    """A checkpoint's folder on a mounted file system."""

    is_remote = False
    can_rename = True

    def __init__(self, path: Path) -> None:
        self.location = path
        # A background save must not follow a later chdir.
        self._path = path.absolute()

    def __str__(self) -> str:
        return str(self.location)

    @property
    def identity(self) -> str:
        return os.path.realpath(self._path)

    @property
    def name(self) -> str:
        return self._path.name

    def _entries(self) -> list[os.DirEntry[str]]:
        with failing_as(f"cannot list {self}"), suppress(FileNotFoundError):
            return list(os.scandir(self._path))
        return []

    def sizes(self) -> dict[str, int]:
        """Return the size of each regular file. A folder that does not exist has none."""
        sizes = {}
        for entry in self._entries():
            with failing_as(f"cannot list {self}"), suppress(FileNotFoundError):
                if entry.is_file():
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def parent(self) -> "LocalFolder":
        return LocalFolder(Path(self.identity).parent)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.location / name)

    def children(self) -> list["LocalFolder"]:
        # A link such as best -> step-100 is a second name, not a second checkpoint.
        names = [entry.name for entry in self._entries() if entry.is_dir(follow_symlinks=False)]
        return [self.child(name) for name in names if name != "lost+found"]

    def modified_ns(self, name: str) -> int:
        return (self._path / name).stat().st_mtime_ns

    def read(self, name: str, most: int) -> bytes:
        with open(self._path / name, "rb") as file:
            return file.read(min(most, os.fstat(file.fileno()).st_size))

    @contextmanager
    def window(self, name: str, start: int, stop: int) -> Iterator[ReadInto]:
        """Give access to the bytes of `name` from `start` to `stop`."""
        with open(self._path / name, "rb", buffering=0) as file:

            def read_into(buffer: memoryview, position: int) -> int:
                count = 0
                while count < len(buffer):
                    if not (got := os.preadv(file.fileno(), [buffer[count:]], position + count)):
                        break
                    count += got
                return count

            yield read_into

    def make(self) -> None:
        missing = [path for path in (self._path, *self._path.parents) if not path.exists()]
        self._path.mkdir(parents=True, exist_ok=True)
        for path in missing:
            LocalFolder(path.parent).sync()

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[Write]:
        """Write a new file, which is on the disk when the block ends."""
        with open(self._path / name, "xb", buffering=1 << 18) as file:
            written = flushing = 0

            def write(data: bytes | memoryview) -> None:
                nonlocal written, flushing
                written += file.write(data)
                if written - flushing >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                    # Linux starts writing these pages now, so the disk works while we hash and copy.
                    with suppress(OSError):  # only advice, which a file system may refuse
                        os.posix_fadvise(file.fileno(), flushing, written - flushing, os.POSIX_FADV_DONTNEED)
                    flushing = written

            yield write
            file.flush()
            os.fsync(file.fileno())

    def rename(self, old: str, new: str) -> None:
        os.replace(self._path / old, self._path / new)

    def install(self, staged: str, name: str, data: bytes) -> None:
        """Atomically make `name` hold `data`, which is in the file `staged` if this folder can rename."""
        self.rename(staged, name)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self._path.rmdir()

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def sync(self) -> None:
        """Make the folder's list of names durable."""
        with self._descriptor() as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network file systems have no such operation: their servers keep the names.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out this machine's other writers, so that of two that start together one goes on."""
        import fcntl

        with self._descriptor() as descriptor, _unlocking(descriptor):
            try:
                _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise second_writer(self) from None
            yield

    @contextmanager
    def hold(self, name: str) -> Iterator[None]:
        """Keep an empty file here for the block, locked if the file system has locks."""
        import fcntl

        # NFS shares a lock between machines only if it is on a file that is open for writing.
        with open(self._path / name, "xb", buffering=0) as file, _unlocking(file.fileno()):
            try:
                _lock(file.fileno(), fcntl.LOCK_EX)
                yield
            finally:
                with suppress(OSError):  # whoever comes next finds it unlocked, and removes it
                    os.remove(self._path / name)

    def remove_unless_held(self, name: str) -> bool | None:
        """Return whether a file from `hold` is gone, or None if there are no locks to tell by."""
        import fcntl

        try:
            with open(self._path / name, "rb", buffering=0) as file, _unlocking(file.fileno()):
                if not _lock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB):
                    return None
                # Under the lock, so that a holder that has yet to lock it sees afterwards that it is gone.
                os.remove(self._path / name)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        except PermissionError:  # another user's
            return None
        return True


def second_writer(folder: object) -> CheckpointError:
    return CheckpointError(
        f"another process is writing to {folder}; ranks of one job must call "
        "torch.distributed.init_process_group before they save"
    )


def _lock(descriptor: int, operation: int) -> bool:
    """Return False if the file system has no such locks. A killed holder loses its lock."""
    import fcntl

    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextmanager
def _unlocking(descriptor: int) -> Iterator[None]:
    """Closing is not enough: a data loader's worker may have forked with the descriptor."""
    import fcntl

    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
