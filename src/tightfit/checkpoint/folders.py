"""Tell a local folder from an fsspec URL. Both kinds have the same operations."""

import os
from pathlib import Path

from tightfit.checkpoint.errors import CheckpointError
from tightfit.checkpoint.local import LocalFolder
from tightfit.checkpoint.remote import RemoteFolder

Location = str | os.PathLike[str]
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
