"""Sizes that do not fit in memory."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from .options import UsageError

# Only PyTorch's CUDA allocator has an exception of its own. The CPU's, CUDA, cuBLAS and cuDNN raise RuntimeError.
_MESSAGES = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC(ATION)?_FAILED|size calculation overflowed"
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or bool(_MESSAGES.search(str(error)))


def host_bytes() -> float:
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # not every system can say
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_host_memory(needed: float, what: str) -> None:
    """Asked beforehand, because Linux grants more memory than it has, and then kills the process without a word."""
    if needed > (available := host_bytes()):
        sizes = f"about {needed / 2**30:,.1f} GiB of memory, and this machine has {available / 2**30:,.1f}"
        raise UsageError(f"{what} would need {sizes}")
