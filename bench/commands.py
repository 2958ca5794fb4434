"""Running a command with its output streamed, a time limit, and no process left behind. Linux only, like Triton."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>


def take_charge_of_descendants() -> None:
    """Call once, in a process whose only children are its commands.

    A process group would miss workers that start sessions of their own, as torchrun's do. A subreaper inherits every
    descendant whose parent dies, so that none can get away.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")
    for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(each, lambda number, frame: sys.exit(128 + number))  # so that `finally` blocks run


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _end_descendants(command: "subprocess.Popen[bytes]") -> None:
    # A second signal must not cut this short.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP, signal.SIGINT})
    command.kill()
    command.wait()
    while children := _children():  # each round orphans the next generation, which becomes ours
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def stream(command: Sequence[str], seconds: float, cwd: Path, environment: Mapping[str, str]) -> tuple[int | None, str]:
    """The exit status, or None if the time ran out, and the output, which is also printed as it comes."""
    end, output = time.monotonic() + seconds, bytearray()
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **environment}
    with subprocess.Popen(command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout is not None
        pipe = process.stdout.fileno()

        def relay(patience: float) -> bool:
            chunk = os.read(pipe, 65536) if select.select([pipe], [], [], patience)[0] else b""
            output.extend(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            return bool(chunk)

        try:
            while (status := process.poll()) is None and time.monotonic() < end:
                if not relay(0.1):
                    time.sleep(0.01)  # a closed pipe is always ready
        finally:
            _end_descendants(process)
        while relay(0):
            pass
    return status, output.decode(errors="replace")
