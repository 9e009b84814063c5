"""The state of the generators that work on a device draws from: its own, and the host's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tightfit.device.backends import HOST, backend_of

RandomState = dict[torch.device, Any]


def random_state(device: torch.device) -> RandomState:
    return {each: backend_of(each).random_state() for each in {HOST, device}}


def set_random_state(state: RandomState) -> None:
    for device, own in state.items():
        backend_of(device).set_random_state(own)


@contextlib.contextmanager
def drawing_again(device: torch.device, state: RandomState | None) -> Iterator[None]:
    """Inside, random draws repeat those made from `state`. Afterwards it is as if none was made."""
    if state is None:
        yield
        return
    current = random_state(device)
    set_random_state(state)
    try:
        yield
    finally:
        set_random_state(current)
