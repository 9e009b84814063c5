"""The exception that checkpoint faults raise."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, found, trusted or loaded. The message names the cause."""


class StorageError(CheckpointError):
    """The storage failed, which says nothing about the file itself."""


def refuse_if(problems: Sequence[str], heading: str) -> None:
    """Raise one error that lists every problem, if there is any."""
    if problems:
        raise CheckpointError("\n  ".join([f"{heading}:", *problems]))


def first_few(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


@contextmanager
def failing_as(what: str, kind: type[CheckpointError] = CheckpointError) -> Iterator[None]:
    """Turn any failure into a `CheckpointError` that starts with `what`.

    Storage clients and users' own code raise types of their own, so nothing narrower will do.
    """
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise kind(f"{what}: {type(error).__name__}: {error}") from error
