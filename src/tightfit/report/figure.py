"""The two charts of a plan. They use no global state of pyplot's, and show no name from the user's model."""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tightfit.device.sizes import format_size
from tightfit.report.content import Charts

# One for each kind of memory, in order.
# After Okabe and Ito, so that colour-blind readers can tell them apart.
_COLOURS = ("#0072b2", "#56b4e9", "#999999", "#009e73", "#e69f00", "#f0e442")
_BUDGET_COLOUR = "#c02a00"
_OPTIMIZER_SHARE = 0.04  # of the width, for a step whose time is not estimated
_FAR = 3  # a budget of more than this many peaks would flatten the chart, and is only named


def drawn(charts: Charts, format: str) -> bytes:
    figure = Figure(figsize=(11, 4), layout="constrained", dpi=120)
    over_time, against_budget = figure.subplots(1, 2, width_ratios=(3, 2))
    _memory(over_time, charts)
    _curve(against_budget, charts)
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


def _memory(axes: Axes, charts: Charts) -> None:
    samples = charts.timeline
    (unit, scale), (clock, tick) = _unit_of(charts.peak_bytes), _clock_of(charts.seconds)
    end = charts.seconds * (1 + _OPTIMIZER_SHARE * (samples[-1].phase == "optimizer")) / tick or 1
    times = [*(sample.start_seconds / tick for sample in samples), end]
    usages = [sample.bytes_by_kind.values() for sample in (*samples, samples[-1])]
    layers = [[nbytes / scale for nbytes in kind] for kind in zip(*usages, strict=True)]
    kinds = list(samples[0].bytes_by_kind)
    axes.stackplot(times, layers, labels=kinds, colors=_COLOURS, step="post", linewidth=0)
    shown = charts.budget_bytes <= _FAR * charts.peak_bytes
    label = f"budget {format_size(charts.budget_bytes)}{'' if shown else ', off the chart'}"
    axes.axhline(charts.budget_bytes / scale, color=_BUDGET_COLOUR, linestyle="--", label=label)
    starts: dict[str, float] = {}
    for sample, time in zip(samples, times, strict=False):
        starts.setdefault({"replay": "backward", "optimizer": "step"}.get(sample.phase, sample.phase), time)
    for phase, time in starts.items():
        axes.axvline(time, color="#555555", linewidth=0.6)
        axes.annotate(phase, (time, 1), (3, -10), axes.get_xaxis_transform(), "offset points", size="small")
    axes.set(
        title=f"Memory over the step: peak {format_size(charts.peak_bytes)}",
        xlabel=f"estimated time ({clock})",
        ylabel=unit,
        xlim=(0, end),
        ylim=(0, 1.1 * max(charts.peak_bytes, charts.budget_bytes * shown, 1) / scale),
    )


def _curve(axes: Axes, charts: Charts) -> None:
    points = charts.curve
    (floor, slowest), (most, fastest) = points[0], points[-1]
    (unit, scale), (clock, tick) = _unit_of(most), _clock_of(slowest)
    shown = charts.budget_bytes <= _FAR * most
    right = 1.08 * max(most, charts.budget_bytes * shown, 1)
    budgets, seconds = zip(*points, (right, fastest), strict=True)
    axes.step([b / scale for b in budgets], [s / tick for s in seconds], where="post", color=_COLOURS[0])
    axes.axvspan(0, floor / scale, color="#eeeeee", label=f"below the floor, {format_size(floor)}")
    axes.axvline(charts.budget_bytes / scale, color=_BUDGET_COLOUR, linestyle="--")
    label = "this plan" if charts.peak_bytes <= charts.budget_bytes else "the leanest plan"
    axes.plot(charts.peak_bytes / scale, charts.seconds / tick, "o", color="black", label=label)
    axes.legend(loc="lower right", fontsize="small")
    axes.set(
        title="Step time against budget",
        xlabel=f"budget ({unit})",
        ylabel=f"estimated time ({clock})",
        xlim=(0, right / scale),
        ylim=(0, 1.1 * max(slowest, charts.seconds) / tick or 1),
    )
