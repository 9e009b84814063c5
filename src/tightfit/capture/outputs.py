"""`outputs=`: drops the fields that the caller does not read.

Dynamo traces this, so they never leave the graph.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any


def selected(result: Any, names: tuple[str, ...]) -> Any:
    if dataclasses.is_dataclass(result):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, Mapping):
        fields = dict(result)
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        fields = dict(zip(result._fields, result, strict=True))
    else:
        raise TypeError(
            f"fit: outputs names fields, but forward returned a {type(result).__name__}, which has none"
        )
    for name in names:
        if name not in fields:
            raise ValueError(f"fit: outputs has {name!r}, but forward returned only {', '.join(fields)}")
        if fields[name] is None:
            raise ValueError(
                f"fit: outputs has {name!r}, but forward returned None for it; did it get labels?"
            )
    kept = {name: value if name in names else None for name, value in fields.items()}
    return kept if type(result) is dict else type(result)(**kept)
