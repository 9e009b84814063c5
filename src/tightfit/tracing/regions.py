"""The places in the user's code that ran eagerly, and why."""

import os
import sys
from typing import Any

import torch

from tightfit.device.progress import say

_MOST_REGIONS = 200
_UNEXPLAINED = "Dynamo did not capture this code"
_NOT_THE_USERS = (
    "<eval_with_key>",  # a captured graph that runs as it is
    os.path.dirname(os.path.dirname(__file__)),
    *(f"{torch.__path__[0]}{os.sep}{p}" for p in ("_", "utils", "autograd", "nn/functional")),
)


def users_place() -> tuple[str, int]:
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def users_line() -> str:
    return "{}:{}".format(*users_place())


class EagerRegions(dict[str, str]):
    """For each place, the reason that it was not captured."""

    def note(self, where: str, why: str) -> None:
        if self.get(where, _UNEXPLAINED) == _UNEXPLAINED and len(self) < _MOST_REGIONS:
            self[where] = why
            say("running eagerly at %s: %s", where, why)

    def note_this_line(self) -> None:
        """Dynamo can skip a whole function without a word, as when it has been recaptured too often."""
        where = users_line()
        if not any(known.rpartition(":")[0] == where.rpartition(":")[0] for known in self):
            self.note(where, _UNEXPLAINED)
