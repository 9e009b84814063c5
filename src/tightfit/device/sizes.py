"""Byte counts as people type and read them."""

import re
from fractions import Fraction
from numbers import Integral

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b|bytes?)?")


def parse_size(size: object, argument: str) -> int:
    """Return `size` in bytes. `argument` names it in errors, as in "fit: budget"."""
    advice = 'give an int of bytes or text such as "20GiB" or "1.5 GB"'
    if isinstance(size, float):
        raise TypeError(f"{argument}={size!r} is ambiguous as a float; {advice}")
    if isinstance(size, Integral) and not isinstance(size, bool):
        count = int(size)
    elif isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().lower())
        if match is None:
            raise ValueError(f"{argument}={size!r} is not a size; {advice}")
        number, prefix, binary, _ = match.groups()
        if prefix is None and "." in number:
            raise ValueError(f"{argument}={size!r} is a fraction of a byte; {advice}")
        unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
        count = int(Fraction(number) * unit)
    else:
        raise TypeError(f"{argument} cannot be a {type(size).__name__}; {advice}")
    if count <= 0:
        raise ValueError(f"{argument}={size!r} must be at least one byte")
    return count


def format_size(count: int) -> str:
    """Return `count` bytes in the largest binary unit that keeps it at 1 or more."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 1 << power:
            return f"{count / (1 << power):.{2 if power >= 30 else 1}f} {unit}"
    return f"{count} B"
