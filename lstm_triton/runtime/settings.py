"""The settings that a call follows. They are only ever read here: no call changes one of PyTorch's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch

from ..torch_internals import constant_when_compiled, cudnn_enabled, matmul_precision, rnn_precision

BackendName = Literal["auto", "triton", "reference"]

# For the whole process: a ContextVar breaks torch.compile's graph, and a thread-local would not reach the autograd
# thread, where checkpointed layers run again.
backend: str = "auto"
_open_blocks: dict[object, str] = {}  # those of several threads need not end in the reverse of their order


@contextmanager
def use_backend(backend: BackendName) -> Iterator[None]:
    """Choose how layers run, in every thread, until the block ends.

    "auto": the kernels on a supported GPU where they should win, and PyTorch elsewhere. "triton": the kernels, or an
    error that says why not. "reference": the equations in plain PyTorch.
    """
    if backend not in get_args(BackendName):
        raise ValueError(f"backend must be one of {get_args(BackendName)}, got {backend!r}")
    block = object()
    _open_blocks[block] = backend
    _follow_newest_block()
    try:
        yield
    finally:
        del _open_blocks[block]
        _follow_newest_block()


def _follow_newest_block() -> None:
    global backend
    backend = ["auto", *_open_blocks.values()][-1]


def allows_tf32(is_cell: bool, exporting: bool = False) -> bool:
    """Whether `torch.nn` would use TF32. Its cells, and its layers without cuDNN, are plain matmuls.

    While it traces, torch.export switches cuDNN off, which is not the user's choice.
    """
    precision = rnn_precision() if not is_cell and (exporting or cudnn_enabled()) else matmul_precision()
    return precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


@constant_when_compiled  # Dynamo cannot read the matmul setting, but it recompiles when that changes
def _allows_tf32_now(is_cell: bool, exporting: bool, *guarded: object) -> bool:
    return allows_tf32(is_cell, exporting)


def allows_tf32_when_compiled(is_cell: bool, exporting: bool) -> bool:
    """Dynamo recompiles when a setting that it has read changes, so it is shown those that it can read."""
    cudnn: Any = torch.backends.cudnn
    return _allows_tf32_now(is_cell, exporting, cudnn.enabled, cudnn.rnn.fp32_precision)
