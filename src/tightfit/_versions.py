"""Which releases of torch have been tried, and what happens on a newer one."""

import ast
import contextlib
import functools
import pkgutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

NEWEST_TRIED = (2, 16)


def _is_untried() -> bool:
    return tuple(int(part) for part in torch.__version__.split(".")[:2]) > NEWEST_TRIED


def _advice() -> str:
    major, minor = NEWEST_TRIED
    return f'upgrade tightfit, or install "torch<{major}.{minor + 1}"'


@contextlib.contextmanager
def naming_what_is_missing() -> Iterator[None]:
    """Around code that only imports or looks up torch's names."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not _is_untried():
            raise
        raise ImportError(
            f"tightfit relies on a private name that torch {torch.__version__} lacks ({error}); {_advice()}"
        ) from error


@functools.cache
def check_torch(function: str, *sources: str) -> None:
    """On an untried release, warn, and look up each name of torch's in these files of the package."""
    if _is_untried():
        with naming_what_is_missing():
            for path in sorted(path for pattern in sources for path in Path(__file__).parent.glob(pattern)):
                for name in torch_names(path.read_text()):
                    _look_up(name)
        warnings.warn(
            f"{function}: tightfit has not been tried with torch {torch.__version__}. "
            f"If it fails, {_advice()}",
            stacklevel=3,
        )


def torch_names(source: str) -> set[str]:
    """Those that it imports from torch, or reaches from `torch` by attributes."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    # A build for the CPU lacks the names for CUDA.
    own = (name for name in names if name.startswith("torch.") and (torch.version.cuda or "cuda" not in name))
    return {name for name in own if name.replace(".", "_").isidentifier()}


def _look_up(name: str) -> None:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(name) from error
