"""The options of `lstm-triton bench` that say what to measure."""

import argparse
from dataclasses import replace

from ..measure import tables
from ..measure.workload import CELL_NAMES, DTYPE_NAMES, Workload
from .options import LARGEST_SIZE, UsageError, add_sizes, size_parser, whole_number

DEFAULT = Workload("bench", "LSTM", steps=50, batch=32, input=128, hidden=256)
SIZES = {
    "steps": "time steps",
    "batch": "sequences",
    "input": "input features",
    "hidden": "hidden units",
    "layers": "stacked layers",
}
SHAPE_OPTIONS = (*SIZES, "cell", "projection", "bidirectional", "dtype", "sequences")
_projection = whole_number(0, LARGEST_SIZE)


def _sweep(text: str) -> tuple[str, list[int]]:
    size, _, values = text.partition("=")
    if size not in (*SIZES, "projection"):
        raise argparse.ArgumentTypeError(f"must start with {'=, '.join(SIZES)}= or projection=, got {text!r}")
    parse = _projection if size == "projection" else size_parser(size)
    return size, list(dict.fromkeys(parse(each.strip()) for each in values.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cell", choices=CELL_NAMES, default=DEFAULT.cell, help="the module (default LSTM)")
    add_sizes(parser, **{name: (getattr(DEFAULT, name), meaning) for name, meaning in SIZES.items()})
    parser.add_argument("--projection", type=_projection, default=0, metavar="N", help="an LSTM's proj_size")
    parser.add_argument("--bidirectional", action="store_true")
    parser.add_argument("--dtype", choices=DTYPE_NAMES, default=DEFAULT.dtype, help="(default float32)")
    parser.add_argument(
        "--sequences",
        choices=("full", "packed", "lengths", "reset"),
        default=DEFAULT.sequences,
        help="ragged ones have lengths uniform in 1..steps; reset hits 2%% of steps (default full)",
    )
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--autocast", choices=DTYPE_NAMES[1:], default="", help="run float32 under autocast")
    precision.add_argument("--no-tf32", action="store_true", dest="exact", help="keep float32 exact")
    several = parser.add_mutually_exclusive_group()
    several.add_argument("--sweep", type=_sweep, metavar="SIZE=N,N,...", help="such as hidden=128,256,512")
    names = [each.name for each in tables.chosen(None)]
    several.add_argument(
        "--workloads",
        nargs="*",
        choices=names,
        metavar="NAME",
        help=f"the table of real projects' shapes, or only some of these rows: {', '.join(names)}",
    )


def _from_table(args: argparse.Namespace) -> list[Workload]:
    for option in SHAPE_OPTIONS:
        if getattr(args, option) != getattr(DEFAULT, option):
            raise UsageError(f"--{option} does not go with --workloads, whose rows have their own")
    rows = tables.chosen(args.workloads) if args.workloads else tables.read(tables.HEADLINE)
    if not (args.autocast or args.exact):
        return rows
    return [
        replace(each, autocast=args.autocast, exact=args.exact) if each.dtype == "float32" else each for each in rows
    ]


def workloads(args: argparse.Namespace) -> list[Workload]:
    if args.workloads is not None:
        return _from_table(args)
    fields = {name: getattr(args, name) for name in (*SHAPE_OPTIONS, "autocast", "exact")}
    try:
        if not args.sweep:
            return [replace(DEFAULT, **fields)]
        size, values = args.sweep
        if size == "steps" and replace(DEFAULT, cell=args.cell).is_cell:
            raise UsageError(f"{args.cell} is a single step: it has no steps to sweep")
        return [replace(DEFAULT, name=f"{size}={value}", **fields | {size: value}) for value in values]
    except ValueError as error:
        raise UsageError(str(error)) from None


def title(args: argparse.Namespace) -> str:
    """What the shape's rows have in common: all of its description but the size that is swept."""
    described = [each.describe().split() for each in workloads(args)]
    return " ".join(words[0] for words in zip(*described, strict=True) if len(set(words)) == 1)
