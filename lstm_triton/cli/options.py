"""What the commands' argument parsers share."""

import argparse


class UsageError(Exception):
    """The user's mistake: shown as one line, with no traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above zero, got {text!r}")
    return int(text)


def add_sizes(parser: argparse.ArgumentParser, **sizes: tuple[int, str]) -> None:
    for name, (default, meaning) in sizes.items():
        parser.add_argument(
            f"--{name}", type=positive, default=default, metavar="N", help=f"{meaning} (default {default})"
        )
