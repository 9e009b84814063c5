"""The ranks of one save or load, which succeed together or raise together.

They talk over a gloo group of their own, so that a background save never interleaves with
training's collectives. Only descriptions travel, never tensor data.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tightfit.checkpoint.errors import CheckpointError, failing_as, first_few

Report = TypeVar("Report")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class _Failure:
    """An error on one rank, in a form that can be sent to the others."""

    message: str


@dataclass(frozen=True)
class RankGroup:
    """The ranks of one save or load, which finish each stage together or all raise."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def agree(
        self, step: str, work: Callable[[], Report], decide: Callable[[list[Report]], list[Answer]]
    ) -> Answer:
        """Run `work` on every rank and `decide` on rank 0, and return this rank's answer.

        If either fails anywhere, every rank raises a `CheckpointError` with the same message; but a
        rank that was interrupted raises its own `KeyboardInterrupt` or `SystemExit`.
        """
        cause: CheckpointError | None = None
        interruption: BaseException | None = None

        def attempt(action: Callable[[], Any]) -> Any:
            nonlocal cause, interruption
            try:
                with failing_as(f"{step} failed"):
                    return action()
            except CheckpointError as error:
                cause = cause or error
                return _Failure(str(error))
            except (KeyboardInterrupt, SystemExit) as error:
                # The others must hear of it, or they would wait, and the next call would be out of step.
                interruption = error
                return _Failure(f"{step} was stopped by {error!r}")

        report = attempt(work)
        if self.rank:
            with failing_as(f"{step} lost contact with rank 0"):
                self._send((step, report), 0)
                answer = self._receive(0)
        else:
            reports = [report, *(self._report_of(rank, step) for rank in range(1, self.size))]
            answers = self._summary(reports) or attempt(lambda: decide(reports))
            if isinstance(answers, _Failure):
                answers = [answers] * self.size
            for rank in range(1, self.size):
                # A dead rank must not keep the answer from the living.
                attempt(lambda rank=rank: self._send(answers[rank], rank))  # type: ignore[misc]
            answer = answers[0]
        if interruption is not None:
            raise interruption
        if isinstance(answer, _Failure):
            raise CheckpointError(answer.message) from (cause and cause.__cause__)
        return answer

    def together(self, step: str, work: Callable[[], object]) -> None:
        """Run `work` on every rank, and return once it has succeeded on all."""

        def discarding() -> None:
            work()

        self.agree(step, discarding, lambda reports: reports)

    def _report_of(self, rank: int, step: str) -> Any:
        try:
            theirs, report = self._receive(rank)
        except RuntimeError as error:
            return _Failure(f"it died or did not join {step} in time: {error}")
        if theirs != step:
            return _Failure(f"it is at {theirs} while rank 0 is at {step}; all must make the same calls")
        return report

    def _summary(self, reports: list[Any]) -> _Failure | None:
        ranks = defaultdict(list)
        for rank, report in enumerate(reports):
            if isinstance(report, _Failure):
                ranks[report.message].append(str(rank))
        lines = [
            message if len(who) == self.size else f"on rank {first_few(who)}: {message}"
            for message, who in ranks.items()
        ]
        return _Failure("\n".join(lines)) if lines else None

    # The group's own methods keep working after destroy_process_group(), which a script may well
    # call while its last save is in the background. torch's object collectives do not.
    def _send(self, message: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        self.group.send([torch.tensor([len(data)], device="cpu")], rank, 0).wait()
        self.group.send([data], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.group.recv([length], rank, 0).wait()
        data = bytearray(int(length))
        self.group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(data)


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def everyone() -> RankGroup:
    """Return the team of all ranks. Every rank must call this at the same point."""
    return RankGroup() if rank_and_size()[1] == 1 else _team_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _team_of(world: object) -> RankGroup:
    with failing_as("cannot reach the other ranks, which must all call save or load"):
        return RankGroup(*rank_and_size(), dist.new_group(backend="gloo"))
