"""Dynamo, kept apart from the user's own `torch.compile`."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

LIMITS_RECAPTURES = "isolate_recompiles" in inspect.signature(torch.compile).parameters


class Dynamo:
    """Dynamo with its own settings, recompile count and memory of sizes, in force only during a call."""

    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any], **settings: Any) -> None:
        from torch._dynamo import config

        options: dict[str, Any] = {"isolate_recompiles": True} if LIMITS_RECAPTURES else {}
        if not LIMITS_RECAPTURES:
            # Without isolation every fitted model of one class draws on the same count.
            settings["recompile_limit"] = settings["accumulated_recompile_limit"]
        self._settings = config.patch(settings)  # made once: each leaves a context variable behind
        self._sizes_seen: Any = None
        with self._settings:
            self._compiled = torch.compile(function, backend=backend, **options)
        self.breaks: list[tuple[str, Sequence[Any]]] = []  # the reason, and the user's stack

    def generalise(self, leading_size: int) -> None:
        """In later captures, a first dimension that has had this size is symbolic."""
        from torch._dynamo import pgo

        for state in (self._sizes_seen or {}).values():
            for seen in state.automatic_dynamic.values():
                if isinstance(seen.size, tuple) and seen.size[:1] == (leading_size,):
                    seen.size = (pgo.auto_dynamic, *seen.size[1:])

    def __call__(self, *args: Any) -> Any:
        from torch._dynamo import pgo, utils

        if self._sizes_seen is None:
            self._sizes_seen = collections.defaultdict(pgo.CodeState)
        theirs, pgo._CODE_STATE = pgo._CODE_STATE, self._sizes_seen
        known = len(utils.graph_break_reasons)
        try:
            with self._settings:
                return self._compiled(*args)
        finally:
            pgo._CODE_STATE = theirs
            self.breaks += [(found.reason, found.user_stack) for found in utils.graph_break_reasons[known:]]
            del utils.graph_break_reasons[known:]


def dynamo_setting(name: str) -> Any:
    from torch._dynamo import config

    return getattr(config, name)
