"""A stand-in for cuBLAS's `cublasGemmEx` on host memory. The numbers are those of cublas_api.h and library_types.h."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .pointers import Span, spans_holding

HANDLE = 0x7C0B_1A50_0000  # wider than an int, so that a call without argtypes loses it

OP_N, OP_T, OP_C = 0, 1, 2
R_32F, R_16F, R_16BF = 0, 2, 14
COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_32F_FAST_TF32 = 68, 69, 77
GEMM_DEFAULT, GEMM_DEFAULT_TENSOR_OP = -1, 99

_ELEMENTS = {R_32F: np.dtype(np.float32), R_16F: np.dtype(np.float16), R_16BF: np.dtype(np.uint16)}
_PLAIN_TYPES = {(each, each, result) for each in _ELEMENTS for result in (each, R_32F)}
_SUPPORTED_TYPES = {  # of A, B and C
    COMPUTE_32F: _PLAIN_TYPES,
    COMPUTE_32F_PEDANTIC: _PLAIN_TYPES,
    COMPUTE_32F_FAST_TF32: {(R_32F, R_32F, R_32F)},
}

_MATRIX = (c_void_p, c_int, c_int)  # address, type, leading dimension
# handle, transa, transb, m, n, k, alpha, A, B, beta, C, computeType, algo
ARGUMENT_TYPES = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int)


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    INVALID_VALUE = 7
    EXECUTION_FAILED = 13
    NOT_SUPPORTED = 15


class _Matrix(NamedTuple):
    """As it is stored: column after column, `leading` elements apart."""

    address: int
    type: int
    leading: int
    rows: int
    columns: int

    def view(self, spans: dict[int, Span]) -> np.ndarray:
        element = _ELEMENTS[self.type]
        size = ((self.columns - 1) * self.leading + self.rows) * element.itemsize
        if self.address not in spans or self.address + size > spans[self.address][1]:
            raise IndexError(f"out_of_bounds: no live tensor holds all of {self}")
        if self.address % element.itemsize:
            raise IndexError(f"misaligned: {self}")
        memory = (ctypes.c_char * size).from_address(self.address)
        strides = (element.itemsize, self.leading * element.itemsize)
        return np.ndarray((self.rows, self.columns), element, memory, strides=strides)

    def read(self, spans: dict[int, Span]) -> np.ndarray:
        stored = self.view(spans)
        return (stored.astype(np.uint32) << 16).view(np.float32) if self.type == R_16BF else stored.astype(np.float32)

    def write(self, spans: dict[int, Span], values: np.ndarray) -> None:
        self.view(spans)[...] = _rounded(values, 16).view(np.uint32) >> 16 if self.type == R_16BF else values


def _rounded(values: np.ndarray, dropped: int) -> np.ndarray:
    """float32 values without their last `dropped` bits, to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    nearest = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped << dropped
    return np.where(np.isnan(values), np.float32("nan"), nearest.view(np.float32))


def _gemm(
    handle, transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm
) -> Status:
    """C = alpha op(A) op(B) + beta C, where op(A) is m x k and op(B) is k x n."""
    if handle != HANDLE:
        return Status.NOT_INITIALIZED
    left = _Matrix(a or 0, a_type, lda, *((m, k) if transa == OP_N else (k, m)))
    right = _Matrix(b or 0, b_type, ldb, *((k, n) if transb == OP_N else (n, k)))
    result = _Matrix(c or 0, c_type, ldc, m, n)
    if min(m, n, k) < 0 or not {transa, transb} <= {OP_N, OP_T, OP_C} or not alpha or not beta:
        return Status.INVALID_VALUE
    if any(each.leading < max(1, each.rows) for each in (left, right, result)):
        return Status.INVALID_VALUE
    if (a_type, b_type, c_type) not in _SUPPORTED_TYPES.get(compute, ()):
        return Status.NOT_SUPPORTED
    if algorithm not in (GEMM_DEFAULT, GEMM_DEFAULT_TENSOR_OP):
        return Status.NOT_SUPPORTED
    if not m or not n:
        return Status.SUCCESS

    alpha, beta = c_float.from_address(alpha).value, c_float.from_address(beta).value
    spans = spans_holding(each.address for each in (left, right, result))
    total = np.zeros((m, n), np.float32)
    if k and alpha:
        x, y = left.read(spans), right.read(spans)
        if compute == COMPUTE_32F_FAST_TF32:
            x, y = _rounded(x, 13), _rounded(y, 13)
        total += alpha * ((x if transa == OP_N else x.T) @ (y if transb == OP_N else y.T))
    if beta:
        total += beta * result.read(spans)
    result.write(spans, total)
    return Status.SUCCESS


class Cublas:
    """What `ctypes.CDLL("libcublas.so")` returns. `executes` says whether a call is to do anything."""

    def __init__(self, executes: Callable[[], bool]) -> None:
        self.executes = executes
        self.calls = 0
        self.fault = ""  # why the latest call that returned EXECUTION_FAILED did
        self._callback = ctypes.CFUNCTYPE(c_int, *ARGUMENT_TYPES)(self._call)
        # Like a real library's symbol, it knows nothing of its arguments until the caller sets `argtypes`.
        self.cublasGemmEx = ctypes.cast(self._callback, ctypes.CFUNCTYPE(c_int))

    def _call(self, *arguments: int | None) -> int:
        self.calls += 1
        if not self.executes():
            return 0
        try:
            with np.errstate(all="ignore"):
                return _gemm(*arguments)
        except Exception as error:  # ctypes would swallow it, and return an arbitrary status
            self.fault = str(error)
            return Status.EXECUTION_FAILED
