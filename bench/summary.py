"""A results file, against the targets."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from lstm_triton.measure.contenders import OURS, OURS_KERNELS, OURS_PLAIN, TORCH, TORCH_LOOP
from lstm_triton.measure.results import is_timed, medians_of, over_baseline, speedup, table

from . import rows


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
        yield "error over torch.nn's, worst row", max(over_baseline(row, "errors") for row in headline), 1.5, False
    if memory := [over_baseline(row, "memory") for row in trained if row["memory"]]:
        yield "training memory over torch.nn's, worst row", max(memory), 0.6, False
    for row in timed:
        name, workload, medians = row["workload"]["name"], row["workload"], medians_of(row)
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
    lines = [table(results["rows"])]
    for what, value, target, more in _targets(results):
        met = value >= target if more else value <= target
        lines.append(
            f"{'met   ' if met else 'MISSED'} {what}: {value:.2f} ({'at least' if more else 'at most'} {target})"
        )
    if missing := missing_headline_rows(results):
        lines.append(f"The means leave out these headline rows, which have no times: {', '.join(missing)}")
    return "\n".join(lines)
