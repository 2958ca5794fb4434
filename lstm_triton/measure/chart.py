"""Speed-ups as bars. This needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Row, caveat, speedup, speedup_over_best


def row_label(row: Row) -> str:
    notes = filter(None, (caveat(row), "inference only, not in the mean" * (not row["training"])))
    return "\n".join([row["workload"]["name"], *(f"({note})" for note in notes)])


def draw_speedups(axes: Axes, rows: Sequence[Row], title: str) -> None:
    """The first row is at the bottom."""
    for shift, ratio, label in ((0.2, speedup, "default calls"), (-0.2, speedup_over_best, "both sides at their best")):
        bars = axes.barh([k + shift for k in range(len(rows))], list(map(ratio, rows)), 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(map(row_label, rows)))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("speed-up over torch.nn, forward plus backward")
    axes.set_title(title)
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)


def save_chart(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = Figure((8, 2 + 0.35 * len(rows)), layout="constrained")
    draw_speedups(figure.subplots(), rows[::-1], title)
    figure.savefig(path, dpi=120)
