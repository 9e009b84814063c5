"""Says what a slow step is doing."""

import logging

import torch.distributed as dist

_log = logging.getLogger("tightfit")


def say(message: str, *values: object) -> None:
    """On rank 0 only, since the others do the same."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0:
        _log.info(message, *values)
