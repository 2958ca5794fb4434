"""The `math` of a traced cell, beyond that of the built-in ones. None branches, as libdevice's tanh and others do."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from ..step.activations import exact_keep, instruction, math_functions, sigmoid_pair


@triton.jit
def complement(x: tl.tensor) -> tl.tensor:
    """1 - sigmoid(x)."""
    return sigmoid_pair(x)[1]


@triton.jit
def gated(x: tl.tensor, value: tl.tensor) -> tl.tensor:
    """sigmoid(x) * value."""
    return sigmoid_pair(x)[0] * value


@triton.jit
def exact_gated(x: tl.tensor, value: tl.tensor) -> tl.tensor:
    gate, rest = sigmoid_pair(x)
    return exact_keep(gate, rest, value)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))))))
    return tl.where(tl.abs(x) < 0.3, series, tl.exp(x) - 1.0)


@triton.jit
def exact_tanh(x: tl.tensor) -> tl.tensor:
    below_one = expm1(-2.0 * tl.abs(x))
    magnitude = -below_one / (2.0 + below_one)
    return tl.where(x < 0.0, -magnitude, magnitude)


@triton.jit
def _log1p_series(x: tl.tensor) -> tl.tensor:
    """From -1/2 to 1. It is that of 2 atanh(z), for z = x / (2 + x)."""
    z = x / (2.0 + x)
    zz = z * z
    return z * (2.0 + zz * (2 / 3 + zz * (2 / 5 + zz * (2 / 7 + zz * (2 / 9 + zz * (2 / 11 + zz * (2 / 13)))))))


@triton.jit
def _logarithm(x: tl.tensor, less_one: tl.tensor) -> tl.tensor:
    """Near 1, the hardware's logarithm has only absolute accuracy."""
    far = instruction("lg2.approx.f32 $0, $1;", x) * 0.6931471805599453
    return tl.where((x > 0.5) & (x < 2.0), _log1p_series(less_one), far)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return _logarithm(x, x - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return _logarithm(1.0 + x, x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0.0, x, 0.0) + _log1p_series(tl.exp(-tl.abs(x)))


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x)


@triton.jit
def power(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    """For an exponent that is no integer."""
    return tl.exp(log(x) * exponent)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    xx, magnitude = x * x, 1.0 - libdevice.erfc(tl.abs(x))
    series = 1.0 - xx * (1 / 3 - xx * (1 / 10 - xx * (1 / 42 - xx * (1 / 216 - xx * (1 / 1320)))))
    return tl.where(tl.abs(x) < 0.5, 1.1283791670955126 * x * series, tl.where(x < 0.0, -magnitude, magnitude))


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    return libdevice.erfc(x)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


def traced_functions(exact: bool) -> dict[str, Any]:
    own = (complement, exp, expm1, log, log1p, softplus, sqrt, rsqrt, power, erf, erfc, maximum, minimum)
    renamed = {"abs": absolute} | ({"gated": exact_gated, "tanh": exact_tanh} if exact else {"gated": gated})
    return math_functions(exact) | {each.__name__: each for each in own} | renamed
