"""The one decision about where a call runs."""

from typing import NamedTuple

import torch

from ..backend import Backend, aten, fused, onnx, reference
from ..call import Signature
from ..kernels import device as kernel_device
from ..torch_internals import constant_when_compiled, cudnn_enabled, transforms_active

GPU = "cuda"  # where `auto` looks for kernels
MOST_STREAMED_WEIGHTS = 2**25  # read in a step
PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter, type(None)}  # any other may want to see operators


class Route(NamedTuple):
    backend: Backend
    reason: str = ""  # why the backend is not the kernels
    opaque: bool = False  # the call goes through our operator, for a compiler, a mode or a tensor subclass to see


@constant_when_compiled  # which also keeps Dynamo from answering `is_exporting`: torch 2.11 says yes under compile
def current_tracer(compiling: bool) -> str:
    """What records or transforms the call: "func", "onnx", "export", "jit", "compile", or nothing."""
    if transforms_active():
        return "func"
    if torch.compiler.is_exporting():
        return "onnx" if torch.onnx.is_in_onnx_export() else "export"
    return "jit" if torch.jit.is_tracing() else "compile" if compiling else ""


def _plain_pytorch(signature: Signature, reason: str) -> Route:
    lack = aten.obstacle(signature)
    return Route(aten, reason) if lack is None else Route(reference, f"{reason}, and {lack}")


def available_route(signature: Signature) -> Route:
    """The kernels if they can run the call, however fast."""
    s = signature
    if s.backend == "reference":
        return Route(reference, "use_backend asked for it")
    elsewhere = s.backend == "auto" and s.device.type != GPU
    obstacle = f"the tensors are on {s.device.type}" if elsewhere else fused.obstacle(s)
    if obstacle is None:
        return Route(fused)
    if s.backend == "triton":
        raise RuntimeError(f"lstm_triton cannot use its kernels: {obstacle}")
    return _plain_pytorch(s, obstacle)


def _cudnn_would_run(signature: Signature) -> bool:
    """As it does for `torch.nn`. Under autocast it would have to run in float32, to keep the states from rounding."""
    s = signature
    return cudnn_enabled() and aten.obstacle(s) is None and not s.very_long and s.dtype == s.state_dtype


def _streaming_wins(signature: Signature, batch: int) -> bool:
    """Against cuDNN, as measured in TF32 alone. The kernels read the weights again for every 32 samples."""
    s = signature
    weights = s.directions * s.hidden * s.width * (s.cell.gates + s.projected)
    return s.dtype == torch.float32 and not s.exact and weights << batch_class(batch) <= MOST_STREAMED_WEIGHTS


def batch_class(batch: int) -> int:
    """0 for up to 32 samples, 1 for up to 64, 2 for up to 128 and so on. A class takes one route."""
    return max((batch - 1) // 32, 0).bit_length()


def _eager_route(signature: Signature, batch: int, observed: bool) -> Route:
    route = available_route(signature)
    if route.backend is not fused:
        return route
    s = signature
    if s.backend == "auto" and _cudnn_would_run(s) and not _streaming_wins(s, batch):
        plan = kernel_device.default_plan_for(signature, 1)  # the family does not depend on the batch
        if plan.family == "streamed":
            return Route(
                aten, f"{plan.reason}, and the streamed kernels are not known to beat cuDNN at this size and precision"
            )
    return Route(fused, opaque=observed)


def choose_route(signature: Signature, batch: int, tracer: str, observed: bool, dynamic_length: bool) -> Route:
    """`observed` is for a dispatch mode or a tensor subclass."""
    s = signature
    if not tracer:
        return _eager_route(s, batch, observed)
    if tracer == "func":
        return Route(reference, "torch.func and forward-mode AD need plain PyTorch")
    if tracer == "onnx" and not s.is_cell:
        lack = onnx.obstacle(s)
        return Route(reference, lack) if lack else Route(onnx, "ONNX has recurrent operators of its own")
    # PyTorch's operator would fix the length of an exported program.
    is_stock = aten.obstacle(s) is None and not dynamic_length
    if tracer == "jit" or (tracer != "compile" and (s.is_cell or is_stock)):
        return _plain_pytorch(s, "a saved graph should need nothing but PyTorch")
    route = available_route(s)
    return route._replace(opaque=route.backend is fused or not s.is_cell)  # a compiler would unroll the time loop
