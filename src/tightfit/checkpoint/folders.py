"""The few file operations that checkpoints need, on a local folder or behind an fsspec URL."""

import errno
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tightfit.checkpoint.errors import CheckpointError, failing_as

Location = str | os.PathLike[str]
ReadInto = Callable[[memoryview, int], int]  # (buffer, position in the file) -> bytes read
Write = Callable[[bytes | memoryview], object]

_WRITEBACK_BYTES = 16 << 20
_UPLOAD_PART_BYTES = 8 << 20
_MOST_UPLOAD_PARTS = 9000  # S3 takes 10,000


class LocalFolder:
    is_remote = False

    def __init__(self, path: Path) -> None:
        self.location = path
        # A background save must not follow a later chdir.
        self._path = path.absolute()

    def __str__(self) -> str:
        return str(self.location)

    @property
    def identity(self) -> str:
        return os.path.realpath(self._path)

    def _entries(self) -> list[os.DirEntry[str]]:
        with failing_as(f"cannot list {self}"), suppress(FileNotFoundError):
            return list(os.scandir(self._path))
        return []

    def sizes(self) -> dict[str, int]:
        """Return the size of each regular file. A folder that does not exist has none."""
        sizes = {}
        for entry in self._entries():
            with suppress(FileNotFoundError):
                if entry.is_file():
                    sizes[entry.name] = entry.stat().st_size
        return sizes

    def children(self) -> list["Folder"]:
        # A link such as best -> step-100 is a second name, not a second checkpoint.
        names = [entry.name for entry in self._entries() if entry.is_dir(follow_symlinks=False)]
        closed = {name for name in names if not os.access(self._path / name, os.R_OK | os.X_OK)}
        for name in sorted(closed - {"lost+found"}):
            warnings.warn(f"{self.location / name} is passed over: no permission to read it", stacklevel=4)
        return [LocalFolder(self.location / name) for name in names if name not in closed]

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
                    os.posix_fadvise(file.fileno(), flushing, written - flushing, os.POSIX_FADV_DONTNEED)
                    flushing = written

            yield write
            file.flush()
            os.fsync(file.fileno())

    def rename(self, old: str, new: str) -> None:
        os.replace(self._path / old, self._path / new)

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
        """Keep other writers out, where the file system has locks. A killed holder loses its lock."""
        import fcntl

        with self._descriptor() as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(
                    f"another process is writing to {self}; ranks of one job must call "
                    "torch.distributed.init_process_group before they save"
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EBADF):
                    raise
            try:
                yield
            finally:
                # Closing is not enough: a data loader's worker may have forked with the descriptor.
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)


class RemoteFolder:
    """`LocalFolder`'s operations on an fsspec file system, where a closed file is durable."""

    is_remote = True

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        self.location = self.identity = url if url.endswith("://") else url.rstrip("/")
        with failing_as(f"cannot open {url}"):
            self._fs, path = url_to_fs(url)
        self._path = path.rstrip("/")

    def __str__(self) -> str:
        return self.location

    def _entries(self, kind: str) -> dict[str, int]:
        # Other ranks and other jobs write here too.
        self._fs.invalidate_cache()
        with failing_as(f"cannot list {self}"), suppress(FileNotFoundError):
            entries = [entry for entry in self._fs.ls(self._path, detail=True) if entry["type"] == kind]
            sizes = {entry["name"].rstrip("/"): entry["size"] for entry in entries}
            return {name.rpartition("/")[2]: size for name, size in sizes.items() if name != self._path}
        return {}

    def sizes(self) -> dict[str, int]:
        return self._entries("file")

    def children(self) -> list["Folder"]:
        if not (names := self._entries("directory")):
            self._require_bucket()
        return [RemoteFolder(f"{self}/{name}") for name in names]

    def _require_bucket(self) -> None:
        """A mistyped bucket must not pass for an empty one, and `makedirs` would even create it."""
        bucket = self._path.partition("/")[0]
        with failing_as(f"cannot reach {self}"):
            if bucket and not self._fs.exists(bucket):
                raise CheckpointError(f"cannot reach {self}: {bucket} does not exist or is not accessible")

    def modified_ns(self, name: str) -> int:
        return int(self._fs.modified(f"{self._path}/{name}").timestamp() * 1e9)

    def read(self, name: str, most: int) -> bytes:
        return self._fs.cat_file(f"{self._path}/{name}", start=0, end=most) if most else b""

    @contextmanager
    def window(self, name: str, start: int, stop: int) -> Iterator[ReadInto]:
        data = io.BytesIO(self._fs.cat_file(f"{self._path}/{name}", start=start, end=stop))

        def read_into(buffer: memoryview, position: int) -> int:
            data.seek(position - start)
            return data.readinto(buffer)

        yield read_into

    def make(self) -> None:
        self._require_bucket()
        self._fs.makedirs(self._path, exist_ok=True)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[Write]:
        part = max(_UPLOAD_PART_BYTES, size // _MOST_UPLOAD_PARTS)
        with self._fs.open(f"{self._path}/{name}", "wb", block_size=part) as file:
            yield file.write

    def rename(self, old: str, new: str) -> None:
        from fsspec import AbstractFileSystem  # type: ignore[import-untyped]

        old, new = f"{self._path}/{old}", f"{self._path}/{new}"
        if type(self._fs).mv is not AbstractFileSystem.mv:
            self._fs.mv(old, new)
        else:
            # What that method does, without taking "run[1]" for a glob. An object store's copy
            # replaces its target atomically.
            self._fs.cp_file(old, new)
            self._fs.rm_file(old)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._path}/{name}")

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self._fs.rmdir(self._path)

    def sync(self) -> None:
        """Nothing to do: the server has made durable whatever it acknowledged."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """fsspec has no locks."""
        yield


Folder = LocalFolder | RemoteFolder


def folder_at(location: Location) -> Folder:
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise CheckpointError(f"a checkpoint's place is a path or a URL, not {location!r:.80}")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" in text:
        return RemoteFolder(text)
    scheme, slash, _ = text.partition(":/")
    if slash and len(scheme) > 1 and scheme.isalnum():
        raise CheckpointError(f"{text} looks like a URL that pathlib has shortened; pass URLs as str")
    path = Path(text).expanduser()
    if os.path.isfile(path):
        raise CheckpointError(f"{path} is a file, and a checkpoint's place is a folder")
    return LocalFolder(path)
