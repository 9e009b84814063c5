"""The few file operations that checkpoints need, behind an fsspec URL."""

import glob
import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tightfit.checkpoint.errors import CheckpointError, failing_as
from tightfit.checkpoint.local import ReadInto, Write

_UPLOAD_PART_BYTES = 8 << 20
_MOST_UPLOAD_PARTS = 9000  # S3 takes 10,000
_PAUSES_SECONDS = (0, 0.1, 0.5, 2, 5, 10)  # before each look for a file that has been committed
_LITERAL_MOVES = {"file", "sftp", "ssh", "ftp", "smb", "webhdfs", "hdfs", "dbfs"}


class RemoteFolder:
    """`LocalFolder`'s operations on an fsspec file system, where a closed file is durable."""

    is_remote = True

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]
        from fsspec.implementations.cached import CachingFileSystem  # type: ignore[import-untyped]

        self.location = self.identity = url if url.endswith("://") else url.rstrip("/")
        with failing_as(f"cannot open {url}"):
            self._fs, path = url_to_fs(url)
        # By a cached manifest, the files of the current one would pass for debris.
        while isinstance(self._fs, CachingFileSystem):
            self._fs = self._fs.fs
        self._path = path.rstrip("/")

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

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

    def parent(self) -> "RemoteFolder | None":
        scheme, _, path = self.location.rpartition("://")
        above = path.rpartition("/")[0]
        return RemoteFolder(f"{scheme}://{above}") if above or self._path.startswith("/") else None

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self}{name}" if self.location.endswith("://") else f"{self}/{name}")

    def children(self) -> list["RemoteFolder"]:
        if not (names := self._entries("directory")):
            self._sees_bucket()
        return [self.child(name) for name in names]

    def _sees_bucket(self) -> bool:
        """Return False if the credentials reach only a part of the bucket, and raise if there is none.

        A mistyped bucket must not pass for an empty one.
        """
        bucket = self._path.partition("/")[0]
        with suppress(Exception):
            if not bucket or self._fs.exists(bucket):
                return True
        try:
            self._fs.ls(bucket)  # unlike `exists`, it tells a refusal from an absence
        except FileNotFoundError:
            raise CheckpointError(f"cannot reach {self}: {bucket} does not exist") from None
        except Exception:  # if more than the bucket's root is out of reach, the next request says so
            pass
        return False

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
        # Otherwise `makedirs` would try to create the bucket. Inside one, folders need no making.
        if self._sees_bucket():
            self._fs.makedirs(self._path, exist_ok=True)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[Write]:
        part = max(_UPLOAD_PART_BYTES, size // _MOST_UPLOAD_PARTS)
        with self._fs.open(f"{self._path}/{name}", "wb", block_size=part) as file:
            yield file.write

    @property
    def can_rename(self) -> bool:
        """If not, this is an object store, where a file appears whole or not at all."""
        from fsspec import AbstractFileSystem  # type: ignore[import-untyped]

        # The default is a copy and a delete, and Azure's copy may go on after the call has returned.
        if type(self._fs).mv is AbstractFileSystem.mv:
            return False
        # Other clients, such as gcsfs, take "run[1]" for a pattern.
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        return not glob.has_magic(self._path) or not _LITERAL_MOVES.isdisjoint(protocols)

    def rename(self, old: str, new: str) -> None:
        self._fs.mv(f"{self._path}/{old}", f"{self._path}/{new}")

    def install(self, staged: str, name: str, data: bytes) -> None:
        if self.can_rename:
            self.rename(staged, name)
        else:
            self._fs.pipe_file(f"{self._path}/{name}", data)
        # The caller goes on to remove what this replaces, so the client's word is not enough.
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            self._fs.invalidate_cache()
            with suppress(OSError):
                if self.read(name, min(len(data), 256)) == data[:256]:
                    return
        raise OSError("the store acknowledged the new file, but does not show it")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._path}/{name}")

    def remove_if_empty(self) -> None:
        # Some clients would remove what is inside too, and adlfs a whole container.
        with suppress(Exception):
            if "/" in self._path and not (self.sizes() or self._entries("directory")):
                self._fs.rmdir(self._path)

    def sync(self) -> None:
        """Nothing to do: the server has made durable whatever it acknowledged."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """fsspec has no locks."""
        yield

    @contextmanager
    def hold(self, name: str) -> Iterator[None]:
        try:
            self._fs.pipe_file(f"{self._path}/{name}", b"")
            yield
        finally:
            with suppress(Exception):  # it expires
                self.remove(name)

    def remove_unless_held(self, name: str) -> None:
        """Without locks, nothing tells a dead holder from a slow one."""
