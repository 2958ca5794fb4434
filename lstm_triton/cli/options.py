"""What the commands' argument parsers share."""

import argparse
import re
from collections.abc import Callable

LARGEST_SIZE = 2**31 - 1
MOST_LAYERS = 1000  # torch.nn's constructor takes time quadratic in this, however little memory they need


class UsageError(Exception):
    """The user's mistake: shown as one line, with no traceback."""


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[-+]?\d{1,30}", text) or not lowest <= int(text) <= highest:
            start = "above zero, up" if lowest == 1 else f"from {lowest:,}"
            raise argparse.ArgumentTypeError(f"must be a whole number {start} to {highest:,}, got {text!r}")
        return int(text)

    return parse


def size_parser(name: str) -> Callable[[str], int]:
    return whole_number(1, MOST_LAYERS if name == "layers" else LARGEST_SIZE)


def add_sizes(parser: argparse.ArgumentParser, **sizes: tuple[int, str]) -> None:
    for name, (default, meaning) in sizes.items():
        kind = size_parser(name)
        parser.add_argument(f"--{name}", type=kind, default=default, metavar="N", help=f"{meaning} (default {default})")
