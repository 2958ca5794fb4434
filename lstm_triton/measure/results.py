"""A workload's row of results, as it is stored in JSON, and the ratios that are read from it."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from . import tables
from .comparison import IN_GRAPH
from .contenders import OURS, TORCH
from .workers import Outcome

Row = dict[str, Any]


def make_row(outcome: Outcome, floor: float | None = None) -> Row:
    """From a workload and its comparison. A row that failed in a late stage keeps what the earlier ones measured."""
    facts = {
        "workload": asdict(outcome.job),
        "headline": outcome.job.name in {each.name for each in tables.read(tables.HEADLINE)},
        "floor": floor,
        "failure": outcome.failure,
    }
    return facts | (asdict(outcome.value) if outcome.value else {})


def medians_of(row: Row, mode: str | None = None) -> dict[str, float]:
    timings = row[mode] if mode else row["training"] or row["inference"]
    return {name: timing["median"] for name, timing in timings.items()}


def is_timed(row: Row) -> bool:
    """Not a row that was wrong, or that failed before it had any times."""
    return bool(row.get("inference")) and not any(name.startswith(OURS) for name in row["wrong"])


def speedup(row: Row, over: str | None = None, mode: str | None = None) -> float:
    medians = medians_of(row, mode)
    return medians[over or row["baseline"]] / medians[OURS]


def over_baseline(row: Row, quantity: str) -> float:
    values = row[quantity]
    return values[OURS] / values[row["baseline"]] if values and values[row["baseline"]] else math.nan


def caveat(row: Row) -> str:
    return "" if row["baseline"] == TORCH else f"against {row['baseline']}"


def speedup_over_best(row: Row) -> float:
    """Each side's fastest way: CUDA graphs for both, and float16 or one-layer modules for torch.nn."""
    medians = medians_of(row)
    ours = min(medians[OURS], medians.get(OURS + IN_GRAPH, medians[OURS]))
    return min(time for name, time in medians.items() if name.startswith(TORCH)) / ours


def _columns(values: Sequence[float], digits: int) -> str:
    return "".join(f"{'-':>9}" if math.isnan(each) else f"{each:9.{digits}f}" for each in values)


def _row_line(row: Row, width: int) -> str:
    name = row["workload"]["name"]
    if "path" not in row:
        return f"{name:<{width}} FAILED: {row['failure']}"
    start = f"{name:<{width}} {row['path'].split()[0]:<9}"
    if not is_timed(row):
        return f"{start} WRONG: {next(fault for who, fault in row['wrong'].items() if who.startswith(OURS))}"
    medians = medians_of(row)
    times = _columns([medians[OURS], medians[row["baseline"]], row["floor"] or math.nan], 3)
    ratios = [speedup(row), speedup_over_best(row), speedup(row, mode="inference")]
    ratios += [over_baseline(row, "memory"), over_baseline(row, "errors")]
    notes = [caveat(row), "inference only" * (not row["training"]), row["failure"] and f"then {row['failure']}"]
    notes += [f"{who} is wrong" for who in row["wrong"]]
    return start + times + _columns(ratios, 2) + "".join(f"  ({n})" for n in notes if n)


def table(rows: Sequence[Row]) -> str:
    columns = ("ours ms", "torch ms", "floor ms", "speed-up", "at best", "no_grad", "memory", "error")
    width = max([12, *(len(row["workload"]["name"]) for row in rows)])
    header = f"{'row':<{width}} {'path':<9}" + "".join(f"{each:>9}" for each in columns)
    return "\n".join([header, *(_row_line(row, width) for row in rows)])
