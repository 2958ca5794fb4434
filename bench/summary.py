"""Ratios and targets from a results file."""

import math
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from lstm_triton.measure.comparison import IN_GRAPH
from lstm_triton.measure.contenders import OURS, OURS_KERNELS, OURS_PLAIN, TORCH, TORCH_LOOP

from . import rows

Row = dict[str, Any]


def _medians(row: Row, mode: str | None = None) -> dict[str, float]:
    timings = row[mode] if mode else row["training"] or row["inference"]
    return {name: timing["median"] for name, timing in timings.items()}


def is_timed(row: Row) -> bool:
    """Not a row that was wrong, or that failed before it had any times."""
    return bool(row.get("inference")) and not any(name.startswith(OURS) for name in row["wrong"])


def speedup(row: Row, over: str | None = None, mode: str | None = None) -> float:
    medians = _medians(row, mode)
    return medians[over or row["baseline"]] / medians[OURS]


def _over_baseline(row: Row, quantity: str) -> float:
    values = row[quantity]
    return values[OURS] / values[row["baseline"]] if values and values[row["baseline"]] else math.nan


def caveat(row: Row) -> str:
    return "" if row["baseline"] == TORCH else f"against {row['baseline']}"


def speedup_over_best(row: Row) -> float:
    """Each side's fastest way: CUDA graphs for both, and float16 or one-layer modules for torch.nn."""
    medians = _medians(row)
    ours = min(medians[OURS], medians.get(OURS + IN_GRAPH, medians[OURS]))
    return min(time for name, time in medians.items() if name.startswith(TORCH)) / ours


def _row_line(row: Row) -> str:
    name = row["workload"]["name"]
    if "path" not in row:
        return f"{name:<12} FAILED: {row['failure']}"
    start = f"{name:<12} {row['path'].split()[0]:<9}"
    if not is_timed(row):
        return f"{start} WRONG: {next(fault for who, fault in row['wrong'].items() if who.startswith(OURS))}"
    medians = _medians(row)
    times = f"{medians[OURS]:9.3f}{medians[row['baseline']]:9.3f}{row['floor'] or math.nan:9.3f}"
    ratios = [speedup(row), speedup_over_best(row), speedup(row, mode="inference")]
    ratios += [_over_baseline(row, "memory"), _over_baseline(row, "errors")]
    notes = [caveat(row), "inference only" * (not row["training"]), row["failure"] and f"then {row['failure']}"]
    notes += [f"{who} is wrong" for who in row["wrong"]]
    return start + times + "".join(f"{ratio:9.2f}" for ratio in ratios) + "".join(f"  ({n})" for n in notes if n)


def _targets(results: dict[str, Any]) -> Iterator[tuple[str, float, float, bool]]:
    """What, its value, its target, and whether more is better."""
    timed = list(filter(is_timed, results["rows"]))
    headline = [row for row in timed if row["headline"]]
    if trained := [row for row in headline if row["training"]]:
        mean = geometric_mean(map(speedup, trained))
        yield f"training speed-up, geometric mean of {len(trained)} rows", mean, 3, True
    if headline:
        mean = geometric_mean(speedup(row, mode="inference") for row in headline)
        yield f"inference speed-up, geometric mean of {len(headline)} rows", mean, 3, True
        yield "speed-up, worst row", min(map(speedup, headline)), 1, True
        yield "error over torch.nn's, worst row", max(_over_baseline(row, "errors") for row in headline), 1.5, False
    if memory := [_over_baseline(row, "memory") for row in trained if row["memory"]]:
        yield "training memory over torch.nn's, worst row", max(memory), 0.6, False
    for row in timed:
        name, workload, medians = row["workload"]["name"], row["workload"], _medians(row)
        if workload["cell"] != "LSTM" and not row["headline"]:
            yield f"{name}: speed-up", speedup(row), 1 if workload["cell"].endswith("Cell") else 3, True
        if OURS_KERNELS in medians:
            yield f"{name}: auto's speed-up over the kernels that it passes over", speedup(row, OURS_KERNELS), 1, True
        if OURS_PLAIN in medians:
            yield (
                f"{name}: time over our plain call's",
                1 / speedup(row, OURS_PLAIN),
                1.1 if TORCH_LOOP in medians else 1,
                False,
            )
        if TORCH_LOOP in medians:
            yield f"{name}: speed-up over the Python loop", speedup(row, TORCH_LOOP), 20, True
        if others := [each for each in medians if not each.startswith((OURS, TORCH))]:
            fastest = min(others, key=medians.__getitem__)
            yield f"{name}: speed-up over {fastest}", speedup(row, fastest), 2, True
    if "first_call_seconds" in results:
        yield "first call, seconds", results["first_call_seconds"], 10, False
    for axis, factors in results.get("growth", {}).items():
        for kind, factor in factors.items():
            yield f"{kind} for ten times the {axis}", factor, 10, False


def missing_headline_rows(results: dict[str, Any]) -> list[str]:
    timed = {row["workload"]["name"] for row in results["rows"] if is_timed(row)}
    return [each.name for each in rows.read(rows.HEADLINE) if each.name not in timed]


def summarize(results: dict[str, Any]) -> str:
    columns = ("ours ms", "torch ms", "floor ms", "speed-up", "at best", "no_grad", "memory", "error")
    lines = [f"{'row':<12} {'path':<9}" + "".join(f"{column:>9}" for column in columns)]
    lines += map(_row_line, results["rows"])
    for what, value, target, more in _targets(results):
        met = value >= target if more else value <= target
        lines.append(
            f"{'met   ' if met else 'MISSED'} {what}: {value:.2f} ({'at least' if more else 'at most'} {target})"
        )
    if missing := missing_headline_rows(results):
        lines.append(f"The means leave out these headline rows, which have no times: {', '.join(missing)}")
    return "\n".join(lines)
