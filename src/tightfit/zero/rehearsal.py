"""Finding out by experiment whether an unknown optimizer still does the same on a share of the parameters.

Copies of it take a few steps on tiny parameters: one as in plain PyTorch, and one on this rank's share, cut
as the real parameters are. If their weights differ, it couples parameters, as a global norm or step size
does, or finds them by their place in a list. A coupling too weak to show in so few steps, or hidden by random
draws, still carries NaN, so the trial is repeated with NaN gradients for the other ranks' parameters. The
real optimizer is not touched.

Nothing is learnt about an optimizer that talks to other ranks itself, nor about a coupling that begins
only after these steps.
"""

import pickle
import random
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightfit._torch import TorchDispatchMode
from tightfit.zero.collectives import Team
from tightfit.zero.family import Family
from tightfit.zero.kinds import Kind
from tightfit.zero.miniature import Miniature
from tightfit.zero.partition import Bundle, Part, working_dtype
from tightfit.zero.share import Share
from tightfit.zero.update import Updater

_STEPS = 7  # Lookahead usually acts at every fifth or sixth
_TOLERANCE = 2e-3  # of the distance that a parameter moves

Weights = dict[Tensor, Tensor]


@dataclass(frozen=True)
class Findings:
    """What trial steps have shown about how an unknown optimizer can be sharded."""

    wants_closure: bool = False  # evaluating the closure beforehand does not give the same step
    refusal: str | None = None


def rehearse(family: Family, kind: Kind, bundles: Sequence[Bundle], team: Team) -> Findings:
    """Return what all ranks have found. Every rank calls it."""
    if kind.known:
        return Findings()
    trial = _Trial(family, kind, bundles, team)
    wants_closure, differs, failure = False, False, None
    try:
        wants_closure, expected = trial.plain_result()
        if trial.changes_anything:
            differs = trial.share_differs(expected, wants_closure) or trial.leaks(expected, wants_closure)
    except _Communicates:
        pass
    except Exception as error:
        failure = error
    wants_closure, differs = map(bool, team.channel.any([wants_closure, differs]))
    name = type(family.outer).__name__
    if failure is not None and (team.size > 1 or kind.by_bucket):
        warnings.warn(
            f"shard: a trial step of {name} on tiny parameters raised {failure!r}, so it is not known "
            "whether it treats each parameter by itself; if it does not, sharding changes its updates",
            stacklevel=4,
        )
    return Findings(wants_closure, _refusal(name, kind, team, trial.failure) if differs else None)


def _refusal(name: str, kind: Kind, team: Team, failure: Exception | None) -> str:
    seen = "gave other weights" if failure is None else f"raised {failure!r}"
    if kind.by_bucket:
        cause = 'It is not element-wise, or cannot be stepped once a bucket; pass layout="whole"'
    elif team.size > 1:
        cause = (
            "It couples parameters, as a global norm or step size does, or keeps something for each outside "
            "its state. To keep all the state on every rank, pass a DeviceMesh of shape (ranks, 1) as group"
        )
    else:
        cause = (
            "It reaches the weights other than through param_groups, so it cannot have fp32 master weights"
        )
    return (
        f"shard: in a trial on tiny parameters, {name} {seen} when it was sharded, so no weight was "
        f"changed. {cause}"
    )


class _Trial:
    """Steps tiny copies of an optimizer, plain and sharded, to see whether their results agree."""

    def __init__(self, family: Family, kind: Kind, bundles: Sequence[Bundle], team: Team) -> None:
        self._family, self._kind, self._bundles, self._team = family, kind, bundles, team
        self._start: Weights = {}
        self.draws = False
        self.failure: Exception | None = None  # of the sharded copy

    @property
    def changes_anything(self) -> bool:
        """Whether the optimizer will see anything but its own parameters, all at once."""
        params = [param for bundle in self._bundles for param in bundle.params]
        proxied = any(working_dtype(p.dtype) != p.dtype or not p.is_contiguous() for p in params)
        return self._team.size > 1 or self._kind.by_bucket or proxied

    def plain_result(self) -> tuple[bool, Weights]:
        """Return whether the optimizer wants the closure, and the weights that it then gives."""
        try:
            without = self._plain(closure=False)
        except Exception:
            return True, self._plain(closure=True)
        try:
            given = self._plain(closure=True)
        except Exception:
            return False, without
        return any(self._far(given[p], without[p], self._start[p]) for p in given), given

    def share_differs(self, expected: Weights, closure: bool) -> bool:
        try:
            shared = self._shared(closure)
        except Exception as error:
            self.failure = error
            return True
        return not self.draws and any(
            self._far(weights, part.of(expected[param]), part.of(self._start[param]))
            for param, part, weights in shared
        )

    def leaks(self, expected: Weights, closure: bool) -> bool:
        """Whether other ranks' gradients reach this rank's weights in plain PyTorch, and not on a share."""
        buckets = [bucket for bundle in self._bundles for bucket in bundle.buckets]
        own = {part.param for bucket in buckets for part in bucket.parts[self._team.rank]}
        if not (others := expected.keys() - own):
            return False
        try:
            plain = self._plain(closure, others)
            reached = {p for p in own if plain[p].isnan().any() and not expected[p].isnan().any()}
            shared = self._shared(closure, others) if reached else []
        except Exception:  # a decomposition may refuse NaN, which says nothing
            return False
        return any(param in reached and not weights.isnan().any() for param, _, weights in shared)

    def _plain(self, closure: bool, poisoned: Container[Tensor] = ()) -> Weights:
        copy = Miniature(self._family, self._team.device, poisoned, widen=True)
        self._start = {param: tiny.detach().clone() for param, tiny in copy.params.items()}
        self._train(copy, lambda evaluate: copy.optimizer.step(*[evaluate] * closure))
        return {param: tiny.detach() for param, tiny in copy.params.items()}

    def _shared(self, closure: bool, poisoned: Container[Tensor] = ()) -> list[tuple[Tensor, Part, Tensor]]:
        """Return, for each of this rank's tiny parts, the real parameter, the part and its weights."""
        copy = Miniature(self._family, self._team.device, poisoned, widen=False)
        bundles = copy.cut(self._bundles, self._team.rank)
        share = Share(copy.optimizer, 0, None)
        share.add(bundles, {p: group for group in copy.optimizer.param_groups for p in group["params"]})
        updater = Updater(Team(self._team.device), share, bundles, self._kind, overlap=False)

        def used() -> set[Tensor]:
            return {tiny for tiny in share.parts if tiny.grad is not None}

        self._train(copy, lambda run: updater.step_with(run, used) if closure else updater.step(used()))
        return [
            (param, part, share.masters.get(part, part.of(tiny.detach())).flatten())
            for param, tiny in copy.params.items()
            for part in share.parts[tiny]
        ]

    def _train(self, copy: Miniature, step: Callable[[Any], object]) -> None:
        detector = _RandomnessDetector()
        with _isolated(self._team.device), torch.no_grad():
            before = _random_state()
            if callable(train := getattr(copy.optimizer, "train", None)):
                train()  # a schedule-free optimizer refuses to step otherwise
            for number in range(_STEPS):
                copy.advance()
                with nullcontext() if number else detector:
                    step(copy.evaluate)
            self.draws |= detector.draws or _random_state() != before

    @staticmethod
    def _far(found: Tensor, expected: Tensor, start: Tensor) -> bool:
        rounding = 8 * torch.finfo(expected.dtype).eps * expected.abs().max()
        return bool((found - expected).abs().max() > _TOLERANCE * (expected - start).abs().max() + rounding)


class _Communicates(BaseException):
    """Stops a trial step that calls a collective.

    It is not an `Exception`, so that neither the optimizer nor the trial takes it for a failure.
    """


class _RandomnessDetector(TorchDispatchMode):
    """Notes whether a trial step draws random numbers, and stops it if it communicates."""

    draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _Communicates
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    numpy = sys.modules.get("numpy.random")
    return [(random.getstate, random.setstate), *([(numpy.get_state, numpy.set_state)] if numpy else [])]


def _random_state() -> bytes:
    return pickle.dumps([torch.get_rng_state().tolist(), *(get() for get, _ in _generators())])


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Keep a trial from moving the random generators, warning, or compiling for its tiny shapes."""
    saved = [(restore, get()) for get, restore in _generators()]
    try:
        with (
            torch.random.fork_rng([] if device.index is None else [device], device_type=device.type),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        for restore, state in saved:
            restore(state)
