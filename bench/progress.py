"""What lets a long script fit a time limit: a deadline, and a results file that a later run continues from."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lstm_triton.measure.versions import versions

from .rows import HERE

RESULTS = HERE / "results"
DEADLINE_SECONDS = 540  # leaves a minute of ten for starting Python and for cleaning up
UNFINISHED = 3  # the exit status when time ran out and nothing had failed


def add_arguments(parser: argparse.ArgumentParser, default_output: str) -> None:
    parser.add_argument(
        "--deadline",
        type=float,
        default=DEADLINE_SECONDS,
        metavar="SECONDS",
        help=f"stop after this long in all (default {DEADLINE_SECONDS})",
    )
    parser.add_argument("--output", type=Path, help=f"the results file (default on a GPU: {default_output})")
    parser.add_argument("--resume", action="store_true", help="keep what the results file holds, and do the rest")
    parser.add_argument("--commit", help="what to record, in a copy of the tree without git")


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip() or "unknown"
    except FileNotFoundError:
        return "unknown"


class Progress:
    """`results` is what the file holds. By default that is bench/results/<folder>/<gpu>.json."""

    def __init__(self, args: argparse.Namespace, folder: str, **settings: Any) -> None:
        self.deadline = time.monotonic() + args.deadline
        gpu = "simulator" if args.rehearse else torch.cuda.get_device_name()
        self.path: Path | None = args.output
        if not self.path and not args.rehearse:
            self.path = RESULTS / folder / f"{re.sub('[^a-z0-9]+', '-', gpu.lower())}.json"
        self.results: dict[str, Any] = {"gpu": gpu, "commit": args.commit or _commit(), "versions": versions()}
        self.results |= settings
        if args.resume and self.path and self.path.exists():
            self._load(self.path)

    def _load(self, path: Path) -> None:
        try:
            earlier = dict(json.loads(path.read_text()))
        except (OSError, TypeError, ValueError) as error:
            raise SystemExit(f"cannot resume from {path}: {error}") from None
        if changed := [key for key, value in self.results.items() if earlier.get(key) != value]:
            raise SystemExit(f"cannot resume from {path}: it differs from this run in {', '.join(changed)}")
        self.results = earlier

    def save(self) -> None:
        """By renaming, so that being killed never leaves half a file."""
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            (draft := self.path.with_name(f"{self.path.name}.draft")).write_text(
                json.dumps(self.results, indent=1) + "\n"
            )
            draft.replace(self.path)

    def finish(self, failed: Sequence[str], unfinished: Sequence[str]) -> None:
        """Exits with the status that these call for."""
        if self.path:
            print(f"results: {self.path}")
        if unfinished:
            print(f"unfinished at the deadline: {', '.join(unfinished)}. Add --resume to continue.")
        if failed:
            print(f"failed or wrong: {', '.join(failed)}")
        sys.exit(1 if failed else UNFINISHED if unfinished else 0)
