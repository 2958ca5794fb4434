"""Ratios and targets from a results file."""

import math
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from lstm_triton.measure.comparison import IN_GRAPH
from lstm_triton.measure.contenders import OURS, OURS_PLAIN, TORCH, TORCH_LOOP

Row = dict[str, Any]


def _medians(row: Row, mode: str | None = None) -> dict[str, float]:
    timings = row[mode] if mode else row["training"] or row["inference"]
    return {name: timing["median"] for name, timing in timings.items()}


def speedup(row: Row, over: str = TORCH, mode: str | None = None) -> float:
    medians = _medians(row, mode)
    return medians[over] / medians[OURS]


def speedup_over_best(row: Row) -> float:
    """Each side's fastest way: CUDA graphs for both, and float16 or one-layer modules for torch.nn."""
    medians = _medians(row)
    ours = min(medians[OURS], medians.get(OURS + IN_GRAPH, medians[OURS]))
    return min(time for name, time in medians.items() if name.startswith(TORCH)) / ours


def _row_line(row: Row) -> str:
    name, path = row["workload"]["name"], row["path"].split()[0]
    if not row["inference"]:
        return f"{name:<12} {path:<9} WRONG: error {row['errors'][OURS]:.1e}"
    medians, memory = _medians(row), row["memory"]
    times = f"{medians[OURS]:9.3f}{medians[TORCH]:9.3f}{row['floor']:9.3f}"
    ratios = [speedup(row), speedup_over_best(row), speedup(row, mode="inference")]
    ratios += [memory[OURS] / memory[TORCH] if memory else math.nan, row["errors"][OURS] / row["errors"][TORCH]]
    return f"{name:<12} {path:<9}{times}" + "".join(f"{ratio:9.2f}" for ratio in ratios)


def _targets(results: dict[str, Any]) -> Iterator[tuple[str, float, float, bool]]:
    """What, its value, its target, and whether more is better."""
    timed = [row for row in results["rows"] if row["inference"]]
    if headline := [row for row in timed if row["headline"]]:
        yield f"speed-up, geometric mean of {len(headline)} rows", geometric_mean(map(speedup, headline)), 3, True
        yield "speed-up, worst row", min(map(speedup, headline)), 1, True
        yield (
            "inference speed-up, geometric mean",
            geometric_mean(speedup(row, mode="inference") for row in headline),
            3,
            True,
        )
        yield (
            "error over torch.nn's, worst row",
            max(row["errors"][OURS] / row["errors"][TORCH] for row in headline),
            1.5,
            False,
        )
        if memory := [
            row["memory"][OURS] / row["memory"][TORCH] for row in headline if row["memory"] and row["training"]
        ]:
            yield "training memory over torch.nn's, worst row", max(memory), 0.6, False
    for row in timed:
        name, workload, medians = row["workload"]["name"], row["workload"], _medians(row)
        if workload["cell"] != "LSTM" and not row["headline"]:
            yield f"{name}: speed-up", speedup(row), 1 if workload["cell"].endswith("Cell") else 3, True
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


def summarize(results: dict[str, Any]) -> str:
    columns = ("ours ms", "torch ms", "floor ms", "speed-up", "at best", "no_grad", "memory", "error")
    lines = [f"{'row':<12} {'path':<9}" + "".join(f"{column:>9}" for column in columns)]
    lines += map(_row_line, results["rows"])
    for what, value, target, more in _targets(results):
        met = value >= target if more else value <= target
        lines.append(
            f"{'met   ' if met else 'MISSED'} {what}: {value:.2f} ({'at least' if more else 'at most'} {target})"
        )
    return "\n".join(lines)
