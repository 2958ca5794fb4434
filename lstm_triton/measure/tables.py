"""The tables of workloads: the headline rows, whose shapes come from real projects, and rows for other features."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .workload import Workload

HEADLINE, FEATURES = (Path(__file__).with_name(name) for name in ("workloads.csv", "features.csv"))


def _workload(row: dict[str, str]) -> Workload:
    kind, _, detail = row["sequences"].partition(":")
    options: dict[str, Any] = {name: int(row[name]) for name in ("steps", "batch", "input", "hidden", "layers")}
    if shortest := re.search(r"(\d+)\.\.", detail):
        options["shortest"] = int(shortest[1])
    if rate := re.search(r"([\d.]+)%", detail):
        options["reset_rate"] = float(rate[1]) / 100
    options |= {"bidirectional": row["bidirectional"] == "yes", "inference_only": "inference only" in detail}
    cell, dtype = row["cell"].removesuffix(": textbook"), row["dtype"].removesuffix(": exact")
    options |= {"textbook": cell != row["cell"], "exact": dtype != row["dtype"]}
    return Workload(
        row["name"], cell, dtype=dtype, sequences=kind, projection=int(row.get("projection") or 0), **options
    )


def read(table: Path) -> list[Workload]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        return [_workload(row) for row in csv.DictReader(file)]


def chosen(names: Sequence[str] | None) -> list[Workload]:
    """Without names, every row."""
    return [each for each in read(HEADLINE) + read(FEATURES) if not names or each.name in names]
