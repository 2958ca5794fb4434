"""Everything that only a GPU can check, in one command."""

import argparse
import re
import shutil
import sys
import time

from lstm_triton.measure.workers import usable_cores

from . import commands, progress, rows

MODULE = [sys.executable, "-m"]
PYTEST = [*MODULE, "pytest", "-q"]
KERNEL_NAMES = "resident_|streamed_|single_step|project_input|parameter_gradients|grouped_products|add_parts"
# Both families, alone and sharing a layer, ragged and not.
SANITIZED = [
    "tests/test_kernels.py",
    "tests/test_sequences.py",
    "-k",
    "test_plans_in or too_small or test_reset or test_packed or large_calls or grouped",
]
LOSS_GAP = 0.03  # of the loss: runs that differ only in rounding drift apart by about 1%


def _commands(rehearse: bool, resume_soak: bool = False) -> dict[str, list[str]]:
    """The quickest first, so that a short run learns the most."""
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--kernel-name", f"regex={KERNEL_NAMES}", "--tool"]
    if rehearse:
        simulated = [*MODULE, "bench.simulate"]
        sizes = ["--steps", "3", "--hidden", "16", "--batch", "2", "--length", "4", "--sample", "2"]
        return {
            "check": [*simulated, "check", "--only", "lstm-cell"],
            "training": [*simulated, "train", "README.md", "--compare", *sizes],
            "tests": [*PYTEST, "tests/test_numerics.py", "-k", "worked_example"],
            "huge": [*PYTEST, "tests/test_concurrency.py", "-m", "huge"],
            "soak": [*MODULE, "bench.soak", "--rehearse", "--cases", "3", "--layers", "1"],
        }
    return {
        "check": [*MODULE, "lstm_triton", "check"],
        "training": [*MODULE, "lstm_triton", "train", "--compare"],
        "tests": [*PYTEST, "-n", str(min(usable_cores(), 8)), "-m", "not huge"],
        "huge": [*PYTEST, "-m", "huge"],
        "soak": [*MODULE, "bench.soak", *["--resume"] * resume_soak],
        "memcheck": [*sanitizer, "memcheck", *PYTEST, *SANITIZED],
        "racecheck": [*sanitizer, "racecheck", *PYTEST, *SANITIZED],
    }


def _training_verdict(output: str) -> str:
    losses = [float(each) for each in re.findall(r"held-out loss (\S+)", output)]
    if "path: resident" not in output:
        return "FAILED: it did not run on the resident kernels"
    if len(losses) != 2 or not abs(losses[0] - losses[1]) <= LOSS_GAP * losses[1]:
        return f"FAILED: our loss and torch.nn's are {losses}"
    return "passed"


def verdict(name: str, status: int, output: str) -> str:
    if name == "soak" and status == progress.UNFINISHED:
        return "unfinished: it reached its own deadline"
    if status:
        return f"FAILED: exit status {status}"
    if name == "training":
        return _training_verdict(output)
    # pytest exits with 0 when it has skipped every test.
    summary = "".join(re.findall(r"^\d+ \w+.* in [\d.]+s", output, re.MULTILINE)[-1:])
    if skipped := re.search(r"(\d+) skipped", summary):
        return f"passed, with {skipped[1]} skipped" if " passed" in summary else "skipped: none of its tests ran"
    return "passed"


def _run(name: str, command: list[str] | None, timeout: float, deadline: float) -> str:
    if command is None:
        return "skipped: it cannot be rehearsed"
    if not shutil.which(command[0]):
        return f"skipped: {command[0]} is not on the PATH"
    # Without the caching allocator, each tensor is an allocation of its own, whose bounds memcheck can see.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
    left = deadline - time.monotonic()
    status, output = commands.stream(command, min(timeout, left), rows.HERE.parent, environment)
    if status is None:
        return f"FAILED: still running after {timeout:.0f} s" if timeout < left else "unfinished: cut by the deadline"
    return verdict(name, status, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument("--only", nargs="+", choices=list(_commands(False)), help="(default: all)")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for each check (default 1200)")
    progress.add_arguments(parser, "bench/results/checks/<gpu>.json")
    args = parser.parse_args()
    rows.device_for(args.rehearse)
    run, names = progress.Progress(args, "checks"), [each for each in _commands(False) if each in (args.only or [each])]
    checks = run.results.setdefault("checks", {})
    available = _commands(args.rehearse, resume_soak="soak" in checks)

    def having(start: str) -> list[str]:
        return [name for name in names if checks.get(name, {"verdict": "unfinished"})["verdict"].startswith(start)]

    def line(name: str) -> str:
        check = checks.get(name, {"seconds": 0, "verdict": "unfinished: not started"})
        return f"{name:<10}{check['seconds']:6.0f} s  {check['verdict']}"

    commands.take_charge_of_descendants()
    # Those tried before go last, so that one that never ends cannot use up every run.
    for name in sorted((each for each in names if each not in having("passed")), key=checks.__contains__):
        if (started := time.monotonic()) < run.deadline:
            print(f"== {name}", flush=True)
            outcome = _run(name, available.get(name), args.timeout, run.deadline)
            checks[name] = {"verdict": outcome, "seconds": time.monotonic() - started}
            run.save()
            print(f"\n== {name}: {outcome}\n", flush=True)
    print(*map(line, names), sep="\n")
    run.finish(having("FAILED"), having("unfinished"))


if __name__ == "__main__":
    main()
