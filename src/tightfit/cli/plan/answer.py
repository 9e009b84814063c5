"""Plans the job on fake tensors."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tightfit import _torch
from tightfit.cli.errors import CommandError, failing_as
from tightfit.cli.plan.job import Job
from tightfit.cli.plan.largest import MOST, largest_batch
from tightfit.cli.plan.models import build
from tightfit.cli.plan.quantized import count_of, format_of
from tightfit.device.progress import say
from tightfit.dry.recipes import TooLarge
from tightfit.dry.routing import CROWDED, EVEN, Routing, filling
from tightfit.dry.run import DryRun
from tightfit.dry.sharding import ImaginedShards
from tightfit.dry.twins import make_fake
from tightfit.dry.values import Assumption
from tightfit.memory.budget import BudgetError
from tightfit.planner.outlook import Usage
from tightfit.planner.plan import Plan


@dataclass(frozen=True)
class Answer:
    """All that `tightfit plan` has found out about a job."""

    job: Job
    fits: bool
    plan: Plan  # the leanest, if none fits
    needed: int  # by that plan, or by the first step's forward if that is more
    at_peak: Usage
    largest_batch: int | None  # None: the budget is "min"
    largest_plan: Plan | None
    parameters: int
    trainable: int
    dtype: torch.dtype  # of most of the weights that are not quantized
    quantized: dict[str, int]  # how many of the parameters are in each format
    inputs: dict[str, tuple[int, ...]]
    outputs: tuple[str, ...] | None
    link_bytes_per_ns: float | None
    eager_regions: dict[str, str]
    assumed: frozenset[Assumption]  # about values
    routing: Routing
    search_ended_early: bool  # so a batch above `largest_batch` may fit too


class _Trials:
    """Plans one job at several batch sizes."""

    def __init__(self, job: Job) -> None:
        self.job, self.workload = job, build(job, torch.device("meta"))
        model = self.workload.model
        self.quantized: Counter[str] = Counter()
        for weight in model.parameters():
            if (name := format_of(weight)) is not None:
                self.quantized[name] += count_of(weight)
        dense = [weight for weight in model.parameters() if format_of(weight) is None]
        self.dtype = max(dense, key=Tensor.numel).dtype if dense else torch.get_default_dtype()
        with failing_as(f"cannot build {job.model} without weights"):
            mode = make_fake(model, job.machine.tensor_device)
        optimizer = job.optimizer_for(model)
        if job.ranks is not None:
            optimizer = ImaginedShards(optimizer, model, job.ranks, job.machine)
        options = replace(job.options, optimizer=optimizer, outputs=self.workload.outputs)
        self.run = DryRun(model, mode, options, job.machine, job.pressed_bytes)
        self.plans: dict[int, Plan] = {}
        self.too_large: set[int] = set()  # batches whose routing this machine cannot work out

    def plan(self, size: int, leanest: bool = False) -> Plan | BudgetError:
        say("planning a batch of %d", size)
        with failing_as(f"cannot run {self.job.model} on a batch of {size}"), self.job.precision():
            try:
                return self.run.plan(lambda: self.workload.batch(size, self.job.length), leanest)
            except BudgetError as refusal:
                return refusal.with_traceback(None)  # which would keep the forward in flight
            except _torch.NEEDS_VALUES as error:
                raise CommandError(
                    f"the forward of {self.job.model} depends on the values in a tensor ({error}), "
                    "which only a real step has; use tightfit.plan_for"
                ) from error

    def __call__(self, size: int) -> tuple[bool, int]:
        found = self.plan(size)
        if isinstance(found, BudgetError):
            return False, found.needed
        self.plans[size] = found
        return True, found.floor

    def searching(self, size: int) -> tuple[bool, int]:
        try:
            return self(size)
        except CommandError as error:
            if not isinstance(error.__cause__, TooLarge):
                raise
            self.too_large.add(size)
            return False, 0

    def first(self) -> tuple[tuple[bool, int], Plan]:
        """The trial of the job's own batch, and its plan: the leanest, if none fits."""
        self.plans.clear()
        result = self(self.job.batch)
        return result, self.plans.get(self.job.batch) or self._leanest()

    def _leanest(self) -> Plan:
        plan = self.plan(self.job.batch, leanest=True)
        assert isinstance(plan, Plan)
        return plan

    def take_worst_routing(self, crowded: Plan) -> bool:
        """After a whole forward under the crowded routing. Returns whether another needs more memory."""
        mode = self.run.fake_mode
        floors, crowded_rows = {CROWDED: crowded.floor}, mode.selected_rows
        mode.routing = EVEN
        floors[EVEN] = self._leanest().floor
        if (between := filling(crowded_rows, mode.selected_rows)) is not None:
            mode.routing = between
            floors[between] = self._leanest().floor
        mode.routing = max(floors, key=floors.__getitem__)
        return mode.routing != CROWDED


def answer_for(job: Job) -> Answer:
    trials, budget = _Trials(job), job.pressed_bytes or job.options.budget.nbytes
    result, plan = trials.first()
    assumed = frozenset(trials.run.fake_mode.assumed)
    if Assumption.ROUTING in assumed and trials.take_worst_routing(plan):
        result, plan = trials.first()
    regions = dict(trials.run.regions)
    usages = [sample.usage for sample in plan._outlook.timeline()]
    largest = None
    if budget is not None:
        say("it %s; looking for the largest batch", "fits" if result[0] else "does not fit")
        plan = plan if result[0] else replace(plan, budget=budget)
        # No batch is small enough if these alone do not fit, and trying costs a capture or two.
        lasting = max(usage.weights + usage.optimizer_state + usage.gradients for usage in usages)
        lasting = max(lasting, plan._outlook.step_bytes - plan._outlook.resident.other)
        first = result[0], plan.floor
        largest = 0 if lasting > budget else largest_batch(trials.searching, budget, job.batch, first)
    weights = list(trials.workload.model.parameters())
    with torch.device("meta"):
        args, kwargs = trials.workload.batch(job.batch, job.length)
    named = {**{f"argument {position}": value for position, value in enumerate(args, 1)}, **kwargs}
    return Answer(
        job=job,
        fits=result[0],
        plan=plan,
        needed=max(plan.peak, result[1]),
        at_peak=max(usages, key=sum),
        largest_batch=largest,
        largest_plan=trials.plans.get(largest or 0),
        parameters=sum(map(count_of, weights)),
        trainable=sum(weight.numel() for weight in weights if weight.requires_grad),
        dtype=trials.dtype,
        quantized=dict(trials.quantized),
        inputs={name: tuple(value.shape) for name, value in named.items() if isinstance(value, Tensor)},
        outputs=trials.workload.outputs,
        link_bytes_per_ns=plan._outlook.planner.chain.link_bytes_per_ns,
        eager_regions=regions,
        assumed=assumed,
        routing=trials.run.fake_mode.routing,
        search_ended_early=(largest or 0) >= MOST or (largest or 0) + 1 in trials.too_large,
    )
