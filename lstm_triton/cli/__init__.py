"""The `lstm-triton` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from .. import __version__
from . import bench, check, train
from .memory import is_out_of_memory
from .options import UsageError

INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _stop(status: int, message: str) -> NoReturn:
    with suppress(BrokenPipeError):
        print(f"lstm-triton: {message}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:  # Python would flush it again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="lstm-triton", description="Fused LSTM, GRU and RNN layers for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in (("check", check), ("train", train), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, refuse=command.error)
    try:
        try:
            parsed = parser.parse_args(arguments)
            parsed.run(parsed)
        except SystemExit:
            sys.stdout.flush()
            raise
        sys.stdout.flush()  # here, where a closed pipe is handled
    except UsageError as error:
        parsed.refuse(str(error))
    except KeyboardInterrupt:
        with suppress(BrokenPipeError):
            print(file=sys.stderr)  # a progress bar, or the terminal's ^C, may have left its line open
        _stop(INTERRUPTED, "interrupted")
    except BrokenPipeError:
        _stop(PIPE_CLOSED, "stopped, because the output was closed")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _stop(1, "out of memory: try smaller sizes")
