"""Everything that only a GPU can check, in one command."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time

from . import rows

PYTEST = [sys.executable, "-m", "pytest", "-q"]
# Both families, alone and sharing a layer, ragged and not.
SANITIZED = [
    "tests/test_kernels.py",
    "tests/test_sequences.py",
    "-k",
    "resident_plans or too_small or test_reset or test_packed",
]
LOSS_GAP = 0.03  # of the loss: runs that differ only in rounding drift apart by about 1%


def _commands(rehearse: bool) -> dict[str, list[str]]:
    module = [sys.executable, "-m"]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--kernel-name", "regex=resident_|stepwise_", "--tool"]
    if rehearse:
        return {
            "tests": [*PYTEST, "tests/test_numerics.py", "-k", "worked_example"],
            "soak": [*module, "bench.soak", "--rehearse", "--cases", "4", "--layers", "2"],
            "training": [*module, "lstm_triton", "train", "--compare", "--steps", "5", "--hidden", "16"],
        }
    return {
        "tests": [*PYTEST, "-n", str(min(os.cpu_count() or 1, 8)), "-m", "not huge"],
        "huge": [*PYTEST, "-m", "huge"],
        "training": [*module, "lstm_triton", "train", "--compare"],
        "soak": [*module, "bench.soak"],
        "memcheck": [*sanitizer, "memcheck", *PYTEST, *SANITIZED],
        "racecheck": [*sanitizer, "racecheck", *PYTEST, *SANITIZED],
    }


def _failure(name: str, command: list[str], timeout: float) -> str | None:
    if not shutil.which(command[0]):
        return f"{command[0]} is not on the PATH"
    # Without the caching allocator, each tensor is an allocation of its own, whose bounds memcheck can see.
    environment = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {})
    options = {"cwd": rows.HERE.parent, "env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as process:  # type: ignore[call-overload]
        try:
            output = process.communicate(timeout=timeout)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
            print(process.communicate()[0])
            if isinstance(stop, KeyboardInterrupt):
                raise
            return f"still running after {timeout:.0f} s"
    print(output, flush=True)
    if process.returncode:
        return f"exit status {process.returncode}"
    if name == "training":
        ours, theirs = map(float, re.findall(r"held-out loss (\S+)", output))
        return None if abs(ours - theirs) <= LOSS_GAP * theirs else f"loss {ours}, against torch.nn's {theirs}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument("--only", nargs="+", choices=list(_commands(False)), help="(default: all)")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for each check (default 1200)")
    args = parser.parse_args()
    if not args.rehearse:
        rows.open_device(False)
    verdicts = []
    for name, command in _commands(args.rehearse).items():
        if not args.only or name in args.only:
            started, failure = time.perf_counter(), _failure(name, command, args.timeout)
            verdicts.append(
                f"{name:<10}{time.perf_counter() - started:6.0f} s  {f'FAILED: {failure}' if failure else 'passed'}"
            )
    print(*verdicts, sep="\n")
    sys.exit(any("FAILED" in each for each in verdicts))


if __name__ == "__main__":
    main()
