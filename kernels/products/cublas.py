"""Matrix products on cuBLAS, at a precision of their own.

PyTorch's matmul takes its precision from a global setting, and changing that would reach other threads. So this calls
the cuBLAS that PyTorch has loaded, with PyTorch's handle, which carries the current stream and a workspace.
"""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ...call import KernelError
from .product import Given, Matrix, Product, Term, Transposed, matrix

# From cublas_api.h and library_types.h. An operation is 0 for a matrix as it is, and 1 for its transpose.
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_32F_FAST_TF32 = 68, 69, 77
_DEFAULT_ALGORITHM = -1
_ONE, _ZERO = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))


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


def _compute_type(dtype: torch.dtype, exact: bool) -> int:
    """Only the pedantic type overrules a handle that the user's setting has put in TF32 mode."""
    if dtype != torch.float32:
        return _COMPUTE_32F
    return _COMPUTE_32F_PEDANTIC if exact else _COMPUTE_32F_FAST_TF32


class Gemms:
    """cuBLAS's calls for a list of products. `dtype` is that of the operands, and `exact` keeps float32 from TF32."""

    def __init__(self, products: Sequence[Product], dtype: torch.dtype, exact: bool) -> None:
        self.products, self.exact = products, exact
        kind, how, calls = _DATA_TYPES[dtype], (_compute_type(dtype, exact), _DEFAULT_ALGORITHM), []
        for out, height, width, transposed, terms in products:
            # cuBLAS is column-major, so it computes the transpose: right^T @ left^T.
            operations, result = (transposed >> 1, transposed & 1), (out.at, _DATA_TYPES[out.dtype], out.stride)
            for (left, right, depth), beta in zip(terms, (_ZERO, _ONE), strict=False):
                operands = (right.at, kind, right.stride, left.at, kind, left.stride)
                calls.append((*operations, width, height, depth, _ONE, *operands, beta, *result, *how))
        # Each call picks its arguments from one list: first those that depend on what is given, then the constants.
        arguments = dict.fromkeys(chain.from_iterable(calls))
        self._given = [(int(each.position), each.plus) for each in arguments if isinstance(each, Given)]
        self._constants = [each for each in arguments if not isinstance(each, Given)]
        order = self._given + self._constants
        self._picks = [itemgetter(*map(order.index, each)) for each in calls]

    def __call__(self, given: Sequence[int], stream: int) -> None:
        """On the current device and stream, which PyTorch's handle carries."""
        try:
            gemm = _gemm_of(load_library())
        except OSError as error:
            raise KernelError(f"cuBLAS could not be loaded ({error})") from error
        handle = torch.cuda.current_blas_handle()
        arguments = [given[position] + plus for position, plus in self._given] + self._constants
        for pick in self._picks:
            if status := gemm(handle, *pick(arguments)):
                raise KernelError(f"cublasGemmEx failed with status {status}")


def _as_stored(position: int, tensor: Tensor) -> tuple[Matrix, bool]:
    """A matrix with a stride of 1, and whether its memory holds its transpose."""
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    if columns <= 1 or column_stride == 1:
        return matrix(position, tensor.dtype, max(row_stride if rows > 1 else 1, columns, 1)), False
    return matrix(position, tensor.dtype, max(column_stride, rows)), True


@lru_cache(256)
def _single(out: Matrix, left: Matrix, right: Matrix, width: int, transposed: int, exact: bool) -> Gemms:
    """After the three addresses, it is given the height and the depth."""
    product = Product(out, Given(3), width, Transposed(transposed), [Term(left, right, Given(4))])
    return Gemms([product], left.dtype, exact)


def multiply(out: Tensor, left: Tensor, right: Tensor, exact: bool) -> None:
    """out = left @ right."""
    (a, left_transposed), (b, right_transposed) = _as_stored(1, left), _as_stored(2, right)
    run = _single(_as_stored(0, out)[0], a, b, right.shape[1], left_transposed + 2 * right_transposed, exact)
    run((out.data_ptr(), left.data_ptr(), right.data_ptr(), *left.shape), 0)
