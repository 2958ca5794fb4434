"""One matrix product on cuBLAS, at a precision of its own.

PyTorch's matmul takes its precision from a global setting, and changing that would reach other threads. So this calls
the cuBLAS that PyTorch has loaded, with PyTorch's handle, which carries the current stream and a workspace.
"""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...call import KernelError

# From cublas_api.h and library_types.h.
_AS_IS, _TRANSPOSED = 0, 1
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_32F_FAST_TF32 = 68, 69, 77
_DEFAULT_ALGORITHM = -1
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


@cache
def load_library() -> Any:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


@cache
def _gemm_of(library: Any) -> Any:
    function, number, pointer = library.cublasGemmEx, ctypes.c_int, ctypes.c_void_p
    matrix = (pointer, number, number)  # its address, type and leading dimension
    function.argtypes = (pointer, *[number] * 5, pointer, *matrix, *matrix, pointer, *matrix, number, number)
    function.restype = number
    return function


def _column_major(matrix: Tensor) -> tuple[int, tuple[int, int, int]]:
    """How cuBLAS, which is column-major, reads the transpose of this matrix. One of its strides is 1."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if columns <= 1 or column_stride == 1:
        operation, leading = _AS_IS, max(row_stride if rows > 1 else 1, columns, 1)
    else:
        operation, leading = _TRANSPOSED, max(column_stride, rows)
    return operation, (matrix.data_ptr(), _DATA_TYPES[matrix.dtype], leading)


def multiply(out: Tensor, left: Tensor, right: Tensor, exact: bool, add: bool = False) -> None:
    """out = left @ right, or with `add` out += left @ right, on the current device.

    The operands have one type, and `out` has that or float32. `exact` keeps float32 from TF32.
    """
    compute = _COMPUTE_32F
    if (
        left.dtype == torch.float32
    ):  # only the pedantic type overrules a handle that the user's setting put in TF32 mode
        compute = _COMPUTE_32F_PEDANTIC if exact else _COMPUTE_32F_FAST_TF32
    (right_operation, a), (left_operation, b), (_, c) = map(_column_major, (right, left, out))
    try:
        gemm = _gemm_of(load_library())
    except OSError as error:
        raise KernelError(f"cuBLAS could not be loaded ({error})") from error
    sizes = right.shape[1], left.shape[0], left.shape[1]
    alpha, beta = ctypes.byref(_ONE), ctypes.byref(_ONE if add else _ZERO)
    handle = torch.cuda.current_blas_handle()
    status = gemm(handle, right_operation, left_operation, *sizes, alpha, *a, *b, beta, *c, compute, _DEFAULT_ALGORITHM)
    if status:
        raise KernelError(f"cublasGemmEx failed with status {status}")
