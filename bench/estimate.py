"""Estimate each row's time on an H100: its time loops, its products, its bytes and the host's share. Needs no GPU.

Only the host's time is measured, on this machine, with nothing launched. The rest comes from `bench/costs`, and is for
ranking two versions of the code: it is not a result.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from lstm_triton.measure.comparison import IN_GRAPH
from lstm_triton.measure.contenders import OURS

from . import rows
from .costs import products, rates, time_loops, traffic
from .costs.work import Work, record
from .progress import RESULTS
from .summary import is_timed

TITLE = "ESTIMATES for an H100, not measurements. Forward plus backward, in microseconds; only the host's are timed."
HEADINGS = (
    f"{'row':<13}{'path':<9}{'cycles a turn':>16}{'turns':>6}{'loops':>9}{'products':>9}{'GPU':>9}"
    f"{'MB':>8}{'B/unit':>7}{'host':>6}  {'bound by':<9}"
)
LEAST_WAIT_SHOWN = 12


class Row(NamedTuple):
    """Times are in microseconds."""

    path: str
    cycles: list[float]  # of a turn: forward, and backward if there is one
    turns: float  # in a step
    loops: float
    products: float
    bytes: int
    bytes_of_unit: float  # in one row, without the layer's input and weights
    host: float
    reason: str = ""  # the plan's

    @property
    def gpu(self) -> float:
        return self.loops + self.products

    @property
    def bound(self) -> str:
        if self.host > self.gpu:
            return "host"
        if self.bytes / rates.HBM_BYTES_PER_MICROSECOND > max(self.loops, self.gpu / 2):
            return "bytes"
        return "loops" if self.loops > self.products else "products"


def estimate_row(work: Work) -> Row:
    s, single_step = work.signature, work.plan.single_step
    loops = [each for each in work.launches if not products.is_product(each)]
    turns = {time_loops.is_backward(each): time_loops.turns_of(each, work) for each in loops}
    return Row(
        path=work.plan.family,
        cycles=[each.cycles for each in turns.values()],
        turns=turns[False].in_step,
        loops=sum(time_loops.microseconds(each, work) for each in loops),
        products=products.total(work),
        bytes=traffic.total(s, work.rows, single_step),
        bytes_of_unit=sum(traffic.of_row(s, single_step)) / (s.directions * s.hidden),
        host=work.host_microseconds,
        reason=work.plan.reason,
    )


def trace(work: Work) -> Iterator[str]:
    for launch in {each.kernel: each for each in work.launches if not products.is_product(each)}.values():
        for title, part in time_loops.turns_of(launch, work).parts.items():
            yield f"{launch.kernel.name}, {title}: {part}\n{part.trace(LEAST_WAIT_SHOWN)}\n"


def _line(name: str, row: Row) -> str:
    cycles = " / ".join(f"{each:.0f}" for each in row.cycles)
    times = "".join(f"{each:9.0f}" for each in (row.loops, row.products, row.gpu))
    moved = f"{row.bytes / 1e6:8.1f}{row.bytes_of_unit:7.0f}"
    return f"{name:<13}{row.path:<9}{cycles:>16}{row.turns:6g}{times}{moved}{row.host:6.0f}  {row.bound:<9}"


def _error(row: Row, measured: dict[str, Any]) -> str:
    """Against a CUDA graph, whose time is the GPU's alone. An eager call's depends on a host that is not this one."""
    timing = (measured["training"] or measured["inference"]).get(OURS + IN_GRAPH)
    is_same_plan = measured["path"].split()[0] == row.path and measured["path"].splitlines()[0].endswith(row.reason)
    if timing is None or not is_same_plan:
        return ""
    found = 1e3 * timing["median"]
    return f"{row.gpu / found - 1:+.0%} of {found:.0f}"


def _measurements(folder: Path) -> dict[str, dict[str, Any]]:
    """The timed rows of each results file of `bench.run`, by the GPU and the commit."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        results = json.loads(path.read_text())
        if timed := {row["workload"]["name"]: row for row in results.get("rows", []) if is_timed(row)}:
            found[f"{results['gpu']} at {results['commit'][:7]}"] = timed
    return found


def _read(path: Path) -> dict[str, Row]:
    try:
        return {name: Row(**fields) for name, fields in json.loads(path.read_text())["estimates"].items()}
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise SystemExit(f"cannot compare with {path}: {type(error).__name__}: {error}") from None


def _means(table: dict[str, Row], earlier: dict[str, Row]) -> Iterator[str]:
    headline = [each.name for each in rows.read(rows.HEADLINE) if each.name in table]
    if headline:
        mean = geometric_mean(table[name].gpu for name in headline)
        yield f"Estimated GPU time, geometric mean of {len(headline)} headline rows: {mean:.0f}"
    if ratios := [table[name].gpu / earlier[name].gpu for name in headline if name in earlier]:
        yield f"Over the earlier estimate, geometric mean of {len(ratios)} headline rows: {geometric_mean(ratios):.2f}"


def main() -> None:
    parser = rows.parser(__doc__)
    names = [each.name for each in rows.chosen(None)]
    parser.add_argument("--trace", choices=names, metavar="ROW", help="show where this row's time loops wait")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the estimates here")
    parser.add_argument("--against", type=Path, metavar="FILE", help="compare with an earlier --output")
    args = parser.parse_args()
    if args.trace:
        print(*trace(record(rows.chosen([args.trace])[0])), sep="\n")
        return
    earlier, measurements, table = _read(args.against) if args.against else {}, _measurements(RESULTS), {}
    extra = [f"{'GPU, host / earlier':>21}"] * bool(earlier) + [f"  error on {each:<20}" for each in measurements]
    print(TITLE, (HEADINGS + "".join(extra)).rstrip(), sep="\n")
    for workload in rows.chosen(args.rows):
        name = workload.name
        row = table[name] = estimate_row(record(workload))
        line = _line(name, row)
        if earlier:
            old = earlier.get(name)
            line += f"{row.gpu / old.gpu:14.2f}{row.host / old.host:7.2f}" if old else " " * 21
        for heading, timed in zip(extra[bool(earlier) :], measurements.values(), strict=True):
            line += f"  {_error(row, timed[name]) if name in timed else ''}".ljust(len(heading))
        print(line.rstrip(), flush=True)
    print(*_means(table, earlier), sep="\n")
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        fields = {name: row._asdict() for name, row in table.items()}
        args.output.write_text(json.dumps({"estimates": fields}, indent=1) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
