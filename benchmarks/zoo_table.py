"""The zoo's rows as a Markdown table, and their summary."""

import math
import statistics
from collections.abc import Sequence

from measure import MiB
from zoo_row import TOLERANCE, Row

HEADINGS = [
    "Model",
    "Kind",
    "Eager, MiB",
    "Own checkpointing, MiB",
    "tightfit's floor, MiB",
    "Floor ratio",
    "Time ratio",
    "Gradients",
    "Notes",
]
NOISE_BYTES = MiB  # of the witness, between one settled step and the next


def differs(row: Row) -> bool:
    return row.error is not None and row.error > TOLERANCE


def _floor_ratio(row: Row) -> float | None:
    return row.floor_bytes / row.own_bytes if row.floor_bytes is not None and row.own_bytes else None


def _time_ratio(row: Row) -> float | None:
    """A refused budget counts as slower than any other, so that it cannot improve the median."""
    if row.refusal:
        return math.inf
    return row.budgeted_seconds / row.own_seconds if row.budgeted_seconds else None


def _overshoot_bytes(row: Row) -> int:
    excess = 0 if row.budgeted_bytes is None else row.budgeted_bytes - row.own_bytes
    return excess if excess > NOISE_BYTES else 0


def _notes(row: Row) -> str:
    notes = [row.failure, row.skipped and f"skipped: {row.skipped}"]
    if row.eager_bytes is not None and row.own_bytes is None:
        notes.append("has no checkpointing of its own")
    if row.own_difference:
        notes.append(f"its own checkpointing changes `{row.own_difference}`")
    if excess := _overshoot_bytes(row):
        notes.append(f"the timed step passed its budget by {excess / MiB:.1f} MiB")
    return "; ".join(filter(None, notes)).replace("|", "\\|")


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def line(row: Row) -> str:
    sizes = ["" if n is None else f"{n / MiB:.1f}" for n in (row.eager_bytes, row.own_bytes, row.floor_bytes)]
    ratios = [
        "" if r is None else "refused" if r == math.inf else f"{r:.2f}"
        for r in (_floor_ratio(row), _time_ratio(row))
    ]
    gradients = "" if row.error is None else "match"
    if differs(row):
        gradients = f"**differ** by {row.error:.0e} in `{row.worst_tensor}`"
    return _line([row.name, row.kind, *sizes, *ratios, gradients, _notes(row)])


def table(rows: Sequence[Row]) -> str:
    return "\n".join([_line(HEADINGS), "|---|---|--:|--:|--:|--:|--:|---|---|", *map(line, rows)])


def summary(rows: Sequence[Row]) -> str:
    def names(chosen) -> str:
        return ", ".join(row.name for row in rows if chosen(row)) or "none"

    def median(ratio_of) -> str:
        ratios = [ratio for ratio in map(ratio_of, rows) if ratio is not None]
        return (
            f"{statistics.median(ratios):.2f}, over {len(ratios)} of {len(rows)} rows"
            if ratios
            else "not measured"
        )

    lines = [f"Failed: {names(lambda row: row.failure)}", f"Skipped: {names(lambda row: row.skipped)}"]
    if compared := [row for row in rows if row.error is not None]:
        matches = sum(not differs(row) for row in compared)
        lines += [
            f"Gradients and buffers match eager: {matches} of {len(rows)} rows",
            f"Differ from eager: {names(differs)}",
            f"Floor above the model's own checkpointing: {names(lambda row: (_floor_ratio(row) or 0) > 1)}",
            f"Median floor ratio: {median(_floor_ratio)}",
            f"Median time ratio: {median(_time_ratio)}",
            f"Refused that budget: {names(lambda row: row.refusal)}",
            f"Passed that budget: {names(_overshoot_bytes)}",
        ]
    else:
        lines.append("tightfit was not measured")
    if hardware := sorted({row.hardware for row in rows} - {""}):
        lines.append(f"Measured on {'; '.join(hardware)}")
    return "\n".join(f"- {text}." for text in lines)
