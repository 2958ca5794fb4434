"""Matrix products outside a time loop that follow the recurrent layers' TF32 setting, and not that of `torch.mm`."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..call import KernelError
from ..kernels import device as kernel_device
from ..kernels.addresses import dense
from ..kernels.products import cublas
from ..torch_internals import is_certain, is_lazy, matmul_precision

MOST_SMALL_PRODUCT = 2**29  # multiplications: up to here, TF32 saves less on the GPU than the operator costs the host


def _for_cublas(matrix: Tensor) -> Tensor:
    """Some columns of a wider matrix need no copy."""
    for as_rows, undo in ((matrix, False), (matrix.t(), True)):
        if as_rows.stride(1) == 1 and as_rows.stride(0) >= as_rows.shape[1]:
            found = dense(as_rows) if is_lazy(as_rows) or as_rows.data_ptr() & 15 else as_rows
            return found.t() if undo else found
    return dense(matrix)


def product_on_cublas(left: Tensor, right: Tensor, exact: bool) -> Tensor:
    left, right = _for_cublas(left), _for_cublas(right)
    out = left.new_empty(left.shape[0], right.shape[1])
    with kernel_device.on(left.device):
        cublas.multiply(out, left, right, exact)
    return out


def _product(left: Tensor, right: Tensor, exact: bool) -> Tensor:
    if left.dtype == torch.float32 and kernel_device.is_supported_gpu(left.device):
        with suppress(KernelError):  # torch.mm differs only in whose TF32 setting it follows
            return product_on_cublas(left, right, exact)
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))  # `out` keeps autocast away


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.exact = inputs[2]


def _product_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right = ctx.saved_tensors
    return matmul(gradient, right.t(), ctx.exact), matmul(left.t(), gradient, ctx.exact), None


# An operator, so that both passes follow the RNN's TF32 setting, under torch.compile too.
matmul = torch.library.custom_op("lstm_triton::matmul", _product, mutates_args=())
matmul.register_fake(lambda left, right, exact: left.new_empty(left.shape[0], right.shape[1]))
matmul.register_autograd(_product_gradients, setup_context=_keep_operands)


def _suits_pytorch(dtype: torch.dtype, multiplications: int, exact: bool) -> bool:
    """Whether PyTorch's own product is accurate enough, and no slower."""
    if dtype != torch.float32 or exact != (matmul_precision() == "tf32"):
        return True
    return not exact and is_certain(multiplications <= MOST_SMALL_PRODUCT)


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    if _suits_pytorch(x.dtype, x.numel() * weight.shape[0], exact):
        return torch.nn.functional.linear(x, weight)
    return matmul(x.flatten(0, -2), weight.t(), exact).unflatten(0, x.shape[:-1])
