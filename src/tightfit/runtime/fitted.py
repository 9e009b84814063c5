"""A fitted model or function: what stands in for its forward, and all that lasts from step to step."""

import contextvars
import functools
import gc
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from tightfit import _torch
from tightfit._torch import fsdp
from tightfit._torch.dynamo import Capture, Dynamo, dynamo_setting
from tightfit.capture import marks, masks
from tightfit.capture.containers import Entrances, own_copy
from tightfit.capture.outputs import has_fields, selected
from tightfit.capture.python_state import JUDGES
from tightfit.capture.switches import left_to_the_planner
from tightfit.device.backends import HOST, backend_of, fitting_device, is_host
from tightfit.device.graphs import Recorder
from tightfit.device.progress import say
from tightfit.device.tiers import GRAIN_BYTES, Tier, tier_for
from tightfit.runtime.captures import Captures
from tightfit.runtime.explain import Verdict
from tightfit.runtime.graphs import CapturedGraph
from tightfit.runtime.limits import DeviceLimit, HostLimit, Staged
from tightfit.runtime.options import Options
from tightfit.runtime.recordings import Recordings
from tightfit.runtime.residents import find_optimizers
from tightfit.runtime.scheduler import Scheduler
from tightfit.runtime.scope import Scope
from tightfit.runtime.tracker import Tracker, users_line
from tightfit.runtime.turns import turn_of
from tightfit.runtime.wrappers import Wrapping, under_ddp, under_fsdp
from tightfit.runtime.writes import Audit
from tightfit.variants.library import Library

_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("tightfit_scope", default=None)
_RECAPTURES = 64  # of one function
_MOST_REGIONS = 200
_UNEXPLAINED = "Dynamo did not capture this code"


@dataclass(frozen=True)
class EagerRegion:
    where: str
    why: str


@dataclass(frozen=True)
class Work:
    """One call that is to run within the budget."""

    forward: Callable[..., Any]
    args: Any
    kwargs: Any
    replaced: bool = False  # it has taken the place of the forward that was fitted, so its result may differ


def _step(
    forward: Callable[..., Any], outputs: tuple[str, ...] | None, replaced: bool, args: Any, kwargs: Any
) -> Any:
    result = forward(*args, **kwargs)
    if outputs is None or (replaced and not has_fields(result, outputs)):
        return result
    return selected(result, outputs)


def _run_graph(graph: "weakref.ref[CapturedGraph]", *args: Any) -> Any:
    scope, captured = _scope.get(), graph()
    assert scope is not None and captured is not None
    return captured(scope, args)


def _backend(
    owner: "weakref.ref[Fitted]", module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """Dynamo keeps this and what it returns for ever, so neither holds more than a weak reference."""
    fitted = owner()
    assert fitted is not None
    say("captured graph %d", len(fitted.graphs) + 1)
    fitted.captures.note(Capture())
    fitted.graphs.append(CapturedGraph(fitted, module, examples))
    return functools.partial(_run_graph, weakref.ref(fitted.graphs[-1]))


class Fitted:
    fake_mode: _torch.FakeTensorMode | None = None  # in a dry run, the one that all its tensors belong to

    def __init__(self, module: nn.Module | None, options: Options) -> None:
        self.module, self.options = module, options
        self.thread = threading.get_ident()  # of the latest forward
        self.audit = Audit()
        self.weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.device = HOST
        self.scheduler = Scheduler(Library(options.compile))
        self.graphs: list[CapturedGraph] = []
        self.recordings = Recordings()
        self.regions: dict[str, str] = {}
        self.verdict: Verdict | None = None
        self.steps = 0
        self.had_ample_room = self.had_to_spill = False
        self._tiers: dict[torch.device, Tier | None] = {}
        self.captures = Captures()
        self._limits: dict[torch.device, DeviceLimit] = {}
        self.host_limit = HostLimit(options.host_budget)
        self._may_miss_optimizers = True
        self._built_by_last_step = self._built()
        self._first_shape: torch.Size | None = None
        self._sizes_have_changed = False
        self._entrances = Entrances()
        self._modules: list[nn.Module] = []
        self._ddp: weakref.ref[nn.parallel.DistributedDataParallel] | None = None

    def _dynamo(self) -> Dynamo:
        return self.captures.dynamo_for(self._modules, self._capture)

    def _capture(self) -> Dynamo:
        say("capturing the forward pass")
        marks.record_marks()
        backend = functools.partial(_backend, weakref.ref(self))
        # A library's one-time notice between the head and the loss would keep the logits whole.
        once = {method for name, method in vars(logging.Logger).items() if name.endswith("_once")}
        quiet = once if self.options.outputs else set()
        return Dynamo(
            own_copy(_step),
            lambda module, examples: backend(module, examples),
            JUDGES,
            optimize_ddp=False,  # segments already let communication overlap backward
            suppress_errors=True,  # it logs them, and the code runs eagerly and is listed
            specialize_float=False,  # one that changes becomes an input
            trace_numpy=False,  # or NumPy's draws would come from torch's generator
            allow_unspec_int_on_nn_module=True,
            capture_scalar_outputs=False,
            capture_dynamic_output_shape_ops=False,
            ignore_logging_functions=dynamo_setting("ignore_logging_functions") | quiet,
            recompile_limit=_RECAPTURES,
            accumulated_recompile_limit=1 << 30,
        )

    def all_weights(self) -> Iterator[Tensor]:
        return iter(list(self.weights.values()))

    def tier(self, device: torch.device) -> Tier | None:
        if device not in self._tiers:
            self._tiers[device] = tier_for(self.options.offload, device, self.host_limit.most_bytes)
        return self._tiers[device]

    def wrapping(self) -> Wrapping:
        if self._ddp is not None and (ddp := self._ddp()) is not None:
            return under_ddp(ddp)
        groups = fsdp.groups_in(self._modules)
        return under_fsdp(groups, self.device) if groups else Wrapping()

    def kinds_of(self, found: Sequence[Tensor], recipes: Sequence[masks.Recipe]) -> tuple[masks.Kind, ...]:
        return masks.classify(found)

    def limit(self, device: torch.device) -> DeviceLimit:
        if device not in self._limits:
            self._limits[device] = DeviceLimit(backend_of(device))
        return self._limits[device]

    def offload_bytes(self, staged: Staged, tier: Tier) -> int | None:
        # torch pins a few bytes for the audit's answers.
        nbytes = max(0, self.host_limit.offload_bytes(staged, tier.pool_bytes) - GRAIN_BYTES)
        tier.shrink_to(nbytes)  # optimizer state may have come since it grew
        return nbytes

    def close(self) -> None:
        """Pinned memory and files go now, or with the last forward in flight."""
        self._tiers.clear()

    def prepare(self, device: torch.device) -> None:
        """Before a forward is measured."""
        backend_of(device).warm_up()
        backend_of(device).keep_reserve()
        if self.options.cuda_graphs:
            Recorder.prepare(device)
        self.limit(device).notice_shortages()

    def __call__(self, work: Work) -> Any:
        if not torch.is_grad_enabled():
            return work.forward(*work.args, **work.kwargs)
        if _scope.get() is not None:  # inside another fitted call, whose budget governs
            tensors = _torch.tensor_leaves((work.args, work.kwargs))
            self.find_device(tensors)
            return self._captured(self._dynamo(), work, tensors)
        return self.run(work, None)[0]

    def _captured(self, dynamo: Dynamo, work: Work, tensors: Sequence[Tensor]) -> Any:
        outputs = self.options.outputs if self.module is None or self.module.training else None
        arguments = work.forward, outputs, work.replaced, work.args, work.kwargs
        if _torch.takes_derivatives_itself():
            self.note_region(
                users_line(), "segments have no forward-mode derivatives and no torch.func rules"
            )
            return _step(*arguments)
        self._notice_new_sizes(dynamo, tensors)
        try:
            with (
                left_to_the_planner(self._modules, outputs, work.kwargs),
                self._entrances.opened(self._modules),
            ):
                return dynamo(*arguments)
        finally:
            self.captures.end_call()
            while dynamo.breaks:
                reason, stack = dynamo.breaks.pop(0)
                where = f"{stack[-1].filename}:{stack[-1].lineno}" if stack else "an unknown line"
                self.note_region(where, f"graph break: {reason.strip().partition(chr(10))[0]}")

    def _notice_new_sizes(self, dynamo: Dynamo, arguments: Sequence[Tensor]) -> None:
        """Where lengths change, an epoch's last batch is smaller too. One recapture can serve both."""
        if self._sizes_have_changed:
            return
        shape = next((tensor.shape for tensor in arguments if tensor.dim()), None)
        self._first_shape = first = self._first_shape or shape
        if first and shape and first != shape:
            dynamo.generalise(first[0])
            self._sizes_have_changed = True

    def find_device(self, arguments: Sequence[Tensor]) -> torch.device:
        if self.module is not None:
            self._modules, tensors = _torch.members(self.module)
            self.weights.update((id(t), t) for t in tensors if id(t) not in self.weights)
        if (ddp := _torch.active_ddp()) is not None:
            self._ddp = weakref.ref(ddp)
        tensors = list(self.all_weights())
        if all(is_host(weight.device) for weight in tensors):
            tensors += arguments
        self.device = fitting_device(tensor.device for tensor in tensors)
        return self.device

    def run(self, work: Work, written: list[tuple[Tensor, Tensor]] | None) -> tuple[Any, Scope]:
        """With `written` it is a trial, which adds each tensor that it changes, and the old value,
        to that list.
        """
        # A forward inside a backward, as under `torch.utils.checkpoint`, belongs to that step's thread.
        thread = threading.get_ident() if _torch.backward_pass_id() < 0 else self.thread
        with turn_of(thread):
            self.thread = thread
            self.audit.look()
            return self._run(work, written)

    def _run(self, work: Work, written: list[tuple[Tensor, Tensor]] | None) -> tuple[Any, Scope]:
        tensors = _torch.tensor_leaves((work.args, work.kwargs))
        device, dynamo = self.find_device(tensors), self._dynamo()
        if self._may_miss_optimizers and self.fake_mode is None:
            find_optimizers()
            self._may_miss_optimizers = written is not None  # one is often made after a trial
        scope = Scope(self, device, tensors, written)
        token, built = _scope.set(scope), self._built()
        try:
            with _torch.keeping_saving_hooks_allowed(), Tracker(scope):
                result = self._captured(dynamo, work, tensors)
            if self._built() != built:
                # Tracing leaves cycles that hold this step's frames, and so its tensors. After a failed
                # trace they can hold a guard too, which switches autograd off as it dies.
                with _torch.keeping_dispatch_keys():
                    gc.collect()
            if self.options.cuda_graphs:
                Recorder.check(self.device)  # only now is a function's device known
            scope.finish(result)
        except torch.OutOfMemoryError as error:
            scope.abandon()
            self._may_miss_optimizers = True  # a search for the batch size makes a new one for each try
            raise scope.as_refusal(error)  # noqa: B904
        except BaseException:
            scope.abandon()
            raise
        finally:
            _scope.reset(token)
        return result, scope

    def _built(self) -> tuple[int, ...]:
        return len(self.graphs), len(self.regions), self.scheduler.library.compiles, self.scheduler.builds

    def note_region(self, where: str, why: str) -> None:
        if self.regions.get(where, _UNEXPLAINED) == _UNEXPLAINED and len(self.regions) < _MOST_REGIONS:
            self.regions[where] = why
            say("running eagerly at %s: %s", where, why)

    def note_eager_code(self) -> None:
        """Dynamo can skip a whole function without a word, as when it has been recaptured too often."""
        where = users_line()
        if not any(known.rpartition(":")[0] == where.rpartition(":")[0] for known in self.regions):
            self.note_region(where, _UNEXPLAINED)

    def stepped(self, verdict: Verdict, first_pass: bool) -> None:
        self.verdict, self.steps = verdict, self.steps + first_pass
        planner = verdict.decision.planner
        self.had_ample_room = (
            1.25 * planner.outcome(planner.unconstrained).peak_bytes <= verdict.room.free_bytes
        )
        if self.options.cuda_graphs and first_pass:
            self.recordings.settle(verdict)
        spilled = sum(verdict.spilled_bytes.values())
        self.had_to_spill = spilled > 0 and planner.floor_bytes + spilled > verdict.room.free_bytes
        before = backend_of(self.device).high_water_bytes()
        if before is not None:
            _torch.after_backward(functools.partial(self._learn, verdict, before))

    def _learn(self, verdict: Verdict, before: int) -> None:
        """The allocator's high-water mark is the user's to reset, so it tells only of a new record.

        Compiling and the first sight of a shape try out kernels, which later steps do not repeat.
        """
        after, built = backend_of(self.device).high_water_bytes() or 0, self._built()
        if after > before and built == self._built_by_last_step:
            self.limit(self.device).learn(verdict.total(verdict.decision.outcome.peak_bytes), after)
        self._built_by_last_step = built

    def remedies(self, verdict: Verdict | None) -> list[str]:
        remedies = []
        if self.options.outputs is None and verdict is not None:
            outputs = max((bound.shared_bytes for _, bound in verdict.decision.script.visits()), default=0)
            if 8 * outputs > verdict.decision.outcome.peak_bytes:
                remedies.append(
                    'pass outputs=["loss"] so that unread outputs, such as logits, need never exist whole'
                )
        if self.tier(self.device) is None:
            remedies.append("pass a directory as offload")
        if self.regions:
            remedies.append("make the code in stats_of(model).eager_regions capturable")
        return remedies
