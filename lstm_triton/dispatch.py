"""The one decision about where a call runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch
from torch.autograd import forward_ad

from .kernels import device as kernel_device

Backend = Literal["auto", "triton", "reference"]
Function = TypeVar("Function", bound=Callable[..., Any])
KERNELS, ATEN, REFERENCE, ONNX = "kernels", "aten", "reference", "onnx"
rnn_settings: Any = torch.backends.cudnn.rnn

# For the whole process: a ContextVar breaks torch.compile's graph, and a thread-local would not reach the autograd
# thread, where checkpointed layers run again.
_backend: str = "auto"
_open_blocks: dict[object, str] = {}  # those of several threads need not end in the reverse of their order


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Choose how layers run, in every thread, until the block ends.

    "auto": the kernels on a supported GPU, and PyTorch elsewhere. "triton": the kernels, or an error that says why
    not. "reference": the equations in plain PyTorch.
    """
    global _backend
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}")
    block = object()
    _backend = _open_blocks[block] = backend
    try:
        yield
    finally:
        del _open_blocks[block]
        _backend = ["auto", *_open_blocks.values()][-1]


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Neither can see into a kernel."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class Route(NamedTuple):
    path: str
    reason: str  # why the path is not the kernels
    opaque: bool = False  # each layer is a single node of the graph, where the path would otherwise be inlined


_FUSED = Route(KERNELS, "", opaque=True)


def _constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant_when_compiled  # which also keeps Dynamo from answering `is_exporting`: torch 2.11 says yes under compile
def _decide(
    backend: str, device: torch.device, dtype: torch.dtype, stock: bool, is_cell: bool, compiling: bool
) -> Route:
    if transforms_active():
        return Route(REFERENCE, "torch.func and forward-mode AD need plain PyTorch")
    exporting = torch.compiler.is_exporting()
    if exporting and not is_cell and torch.onnx.is_in_onnx_export():
        return Route(ONNX, "ONNX has recurrent operators of its own")
    if torch.jit.is_tracing() or (exporting and (stock or is_cell)):
        return Route(ATEN if stock else REFERENCE, "a saved graph should need nothing but PyTorch")
    opaque = compiling and not is_cell  # a compiler would unroll the time loop
    if backend == "reference":
        return Route(REFERENCE, "use_backend asked for it", opaque=opaque)
    if backend == "auto" and device.type != "cuda":
        obstacle: str | None = f"the tensors are on {device.type}"
    else:
        obstacle = kernel_device.obstacle(device, dtype)
    if obstacle is None:
        return _FUSED
    if backend == "triton":
        raise RuntimeError(f"lstm_triton cannot use its kernels: {obstacle}")
    if stock:
        return Route(ATEN, obstacle, opaque=opaque)
    return Route(REFERENCE, f"{obstacle}, and PyTorch has no operator for this call", opaque=opaque)


def leaves_to_torch(input: object, rank: int) -> bool:
    """Whether a plain call of a stock layer can go to `torch.nn`'s own method, and so cost no more than it does."""
    if _backend != "auto" or type(input) is not torch.Tensor or torch.compiler.is_compiling():
        return False
    if input.is_cuda and kernel_device.obstacle(input.device, input.dtype) is None:
        return False
    if input.dim() != rank:  # torch.nn's unbatched states are views, which cannot be detached in place
        return False
    if torch._C._is_any_autocast_enabled() and not (input.is_cuda and torch.get_autocast_dtype("cuda") == torch.half):
        return False  # torch.nn would choose the dtype itself
    return not (transforms_active() or torch.jit.is_tracing())


def route(device: torch.device, dtype: torch.dtype, stock: bool, is_cell: bool) -> Route:
    """`stock` says that PyTorch's own operator can express the call."""
    return _decide(_backend, device, dtype, stock, is_cell, torch.compiler.is_compiling())


@_constant_when_compiled  # Dynamo cannot read this setting, but it recompiles when it changes
def _matmul_precision() -> str:
    return torch.backends.cuda.matmul.fp32_precision


def is_exact(dtype: torch.dtype, is_cell: bool) -> bool:
    """Whether this is float32 without TF32, by the setting that the `torch.nn` module follows."""
    return dtype == torch.float32 and (_matmul_precision() if is_cell else rnn_settings.fp32_precision) != "tf32"
