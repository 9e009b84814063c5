"""Mistakes on the command line, each told in one line."""

import argparse
import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, NoReturn


class CommandError(Exception):
    """The message is all that the user sees."""


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a mistake in the command's own way."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """For the user's code and other libraries', which can raise anything."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise CommandError(f"{what}: {type(error).__name__}: {first_line}") from error


def library(name: str, user: str, requirement: str | None = None) -> Any:
    """Import a package that only `user` needs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise CommandError(f"{user} needs {name} ({error}): pip install {requirement or name}") from error
