"""The `math` of a cell's formulas: activations that keep their relative accuracy when they saturate."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice


@triton.jit
def instruction(ASM: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(ASM, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid_pair(x: tl.tensor) -> tl.tuple:
    """sigmoid(x) and 1 - sigmoid(x). Subtracting, or 0.5 * tanh(x / 2) + 0.5, loses the second when x is large."""
    e = instruction("ex2.approx.ftz.f32 $0, $1;", x * -1.4426950408889634)
    s = instruction("rcp.approx.ftz.f32 $0, $1;", 1.0 + e)
    return s, tl.where(x > 0.0, e * s, 1.0 - s)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return sigmoid_pair(x)[0]


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's tanh is as good as TF32, and no better."""
    return instruction("tanh.approx.f32 $0, $1;", x)


@triton.jit
def exact_tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def tanh_slope(x: tl.tensor) -> tl.tensor:
    """Not 1 - tanh(x)^2: the error of tanh swamps that once x saturates."""
    e = instruction("ex2.approx.ftz.f32 $0, $1;", tl.abs(x) * -2.8853900817779268)
    s = instruction("rcp.approx.ftz.f32 $0, $1;", 0.5 + 0.5 * e)
    return e * s * s


@triton.jit
def keep(gate: tl.tensor, complement: tl.tensor, value: tl.tensor) -> tl.tensor:
    return gate * value


@triton.jit
def exact_keep(gate: tl.tensor, complement: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Rounding a gate close to 1 errs the same way at every step, which exact float32 cannot afford."""
    return tl.where(gate > 0.5, value - complement * value, gate * value)


@triton.jit
def where(condition: tl.tensor, chosen: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(condition, chosen, otherwise)


def math_functions(exact: bool) -> dict[str, Any]:
    return {
        "sigmoid": sigmoid,
        "sigmoid_pair": sigmoid_pair,
        "tanh": exact_tanh if exact else tanh,
        "tanh_slope": tanh_slope,
        "keep": exact_keep if exact else keep,
        "where": where,
    }
