"""Draw each row's speed-up from a results file."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from .rows import HERE
from .summary import speedup, speedup_over_best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="(default: every file in bench/results)")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs" / "speedup.png")
    args = parser.parse_args()
    if not (files := args.results or sorted(HERE.glob("results/*.json"))):
        parser.error("there are no results yet: run `python -m bench.run` on a GPU")
    figure = Figure((8 * len(files), 6), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        results = json.loads(file.read_text())
        headline = [row for row in results["rows"] if row["headline"]]
        if wrong := [row["workload"]["name"] for row in headline if not row["inference"]]:
            parser.error(f"{file} has rows with wrong results: {', '.join(wrong)}")
        headline.sort(key=speedup)
        for shift, ratio, label in (
            (0.2, speedup, "default calls"),
            (-0.2, speedup_over_best, "both sides at their best"),
        ):
            bars = axes.barh([k + shift for k in range(len(headline))], list(map(ratio, headline)), 0.4, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(headline)), [row["workload"]["name"] for row in headline])
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel("speed-up over torch.nn, forward plus backward")
        axes.set_title(f"{results['gpu']}: geometric mean {geometric_mean(map(speedup, headline)):.2f}x")
        axes.legend(loc="lower right")
    figure.savefig(args.output, dpi=120)


if __name__ == "__main__":
    main()
