"""The few file operations that checkpoints need, behind an fsspec URL."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tightfit.checkpoint.errors import CheckpointError, failing_as
from tightfit.checkpoint.local import ReadInto, Write

_UPLOAD_PART_BYTES = 8 << 20
_MOST_UPLOAD_PARTS = 9000  # S3 takes 10,000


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
            self._require_bucket()
        return [self.child(name) for name in names]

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
