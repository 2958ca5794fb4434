"""Draw each row's speed-up from a results file."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from lstm_triton.measure.chart import draw_speedups
from lstm_triton.measure.results import is_timed, speedup

from .rows import HERE
from .summary import missing_headline_rows


def title(results: dict[str, Any]) -> str:
    ratios = [speedup(row) for row in results["rows"] if row["headline"] and row["training"]]
    text = f"{results['gpu']}: geometric mean {geometric_mean(ratios):.2f}x over {len(ratios)} training rows"
    missing = len(missing_headline_rows(results))
    return f"{text}\n({missing} headline rows were not run)" if missing else text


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
        if wrong := [row["workload"]["name"] for row in headline if not is_timed(row)]:
            parser.error(f"{file} has rows that failed or were wrong: {', '.join(wrong)}")
        if not any(row["training"] for row in headline):
            parser.error(f"{file} has no headline row with training times")
        draw_speedups(axes, sorted(headline, key=speedup), title(results))
    figure.savefig(args.output, dpi=120)


if __name__ == "__main__":
    main()
