"""What a result should be recorded with."""

import platform
from importlib import import_module

import torch

from .. import __version__


def versions() -> dict[str, str | int | None]:
    try:
        triton = import_module("triton").__version__
    except ImportError:
        triton = None
    return {
        "lstm_triton": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if torch.cuda.is_available() else None,
    }


def versions_line() -> str:
    return ", ".join(f"{name} {version or 'none'}" for name, version in versions().items())
