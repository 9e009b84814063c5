"""The two charts of a plan. They use no global state of pyplot's, and show no name from the user's model."""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tightfit.device.sizes import format_size
from tightfit.planner.plan import Plan

# In the order of `Usage`. After Okabe and Ito, so that colour-blind readers can tell them apart.
_COLOURS = ("#0072b2", "#56b4e9", "#999999", "#009e73", "#e69f00", "#f0e442")
_BUDGET_COLOUR = "#c02a00"
_OPTIMIZER_SHARE = 0.04  # of the width, for a step whose time is not estimated
_FAR = 3  # a budget of more than this many peaks would flatten the chart, and is only named


def drawn(plan: Plan, format: str) -> bytes:
    figure = Figure(figsize=(11, 4), layout="constrained", dpi=120)
    over_time, against_budget = figure.subplots(1, 2, width_ratios=(3, 2))
    _memory(over_time, plan)
    _curve(against_budget, plan)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*over_time.get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tightfit"}):
        figure.savefig(file, format=format, metadata={"Date": None} if format == "svg" else None)
    return file.getvalue()


def _unit_of(nbytes: int) -> tuple[str, int]:
    name = format_size(nbytes).split()[1]
    return name, 1024 ** "BKMGT".index(name[0])


def _clock_of(seconds: float) -> tuple[str, float]:
    return ("s", 1) if seconds >= 1 else ("ms", 1e-3)


def _memory(axes: Axes, plan: Plan) -> None:
    samples = plan._outlook.timeline()
    (unit, scale), (clock, tick) = _unit_of(plan.peak), _clock_of(plan.seconds)
    end = plan.seconds * (1 + _OPTIMIZER_SHARE * (samples[-1].phase == "optimizer")) / tick or 1
    times = [*(sample.start_seconds / tick for sample in samples), end]
    usages = [sample.usage for sample in (*samples, samples[-1])]
    layers = [[nbytes / scale for nbytes in kind] for kind in zip(*usages, strict=True)]
    axes.stackplot(times, layers, labels=list(usages[0].by_name()), colors=_COLOURS, step="post", linewidth=0)
    shown = plan.budget <= _FAR * plan.peak
    label = f"budget {format_size(plan.budget)}{'' if shown else ', off the chart'}"
    axes.axhline(plan.budget / scale, color=_BUDGET_COLOUR, linestyle="--", label=label)
    starts: dict[str, float] = {}
    for sample, time in zip(samples, times, strict=False):
        starts.setdefault({"replay": "backward", "optimizer": "step"}.get(sample.phase, sample.phase), time)
    for phase, time in starts.items():
        axes.axvline(time, color="#555555", linewidth=0.6)
        axes.annotate(phase, (time, 1), (3, -10), axes.get_xaxis_transform(), "offset points", size="small")
    axes.set(
        title=f"Memory over the step: peak {format_size(plan.peak)}",
        xlabel=f"estimated time ({clock})",
        ylabel=unit,
        xlim=(0, end),
        ylim=(0, 1.1 * max(plan.peak, plan.budget * shown, 1) / scale),
    )


def _curve(axes: Axes, plan: Plan) -> None:
    points = plan._outlook.curve()
    (floor, slowest), (most, fastest) = points[0], points[-1]
    (unit, scale), (clock, tick) = _unit_of(most), _clock_of(slowest)
    shown = plan.budget <= _FAR * most
    right = 1.08 * max(most, plan.budget * shown, 1)
    budgets, seconds = zip(*points, (right, fastest), strict=True)
    axes.step([b / scale for b in budgets], [s / tick for s in seconds], where="post", color=_COLOURS[0])
    axes.axvspan(0, floor / scale, color="#eeeeee", label=f"below the floor, {format_size(floor)}")
    axes.axvline(plan.budget / scale, color=_BUDGET_COLOUR, linestyle="--")
    label = "this plan" if plan.peak <= plan.budget else "the leanest plan"
    axes.plot(plan.peak / scale, plan.seconds / tick, "o", color="black", label=label)
    axes.legend(loc="lower right", fontsize="small")
    axes.set(
        title="Step time against budget",
        xlabel=f"budget ({unit})",
        ylabel=f"estimated time ({clock})",
        xlim=(0, right / scale),
        ylim=(0, 1.1 * max(slowest, plan.seconds) / tick or 1),
    )
