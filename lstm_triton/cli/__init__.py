"""The `lstm-triton` command."""

import argparse
from collections.abc import Sequence

from .. import __version__
from . import bench, train
from .options import UsageError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lstm-triton", description="Fused LSTM, GRU and RNN layers for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("train", train), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, refuse=command.error)
    parsed = parser.parse_args(arguments)
    try:
        parsed.run(parsed)
    except UsageError as error:
        parsed.refuse(str(error))
