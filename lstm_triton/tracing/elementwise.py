"""ATen's elementwise operators as nodes. At a kink, each has the gradient that PyTorch gives it."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from .nodes import ONE, Node, Operand, call, compare, node, number, truth, where
from .values import Obstacle


def _divide(x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise Obstacle("aten.div with a rounding mode is not fused")
    x, y = number(x), number(y)
    return x * (ONE / y) if y.kind == "number" and 1e-30 < abs(y.detail) < 1e30 else x / y


@cache
def _slope_at_bound(name: str, side: str, sides: tuple[str, ...], are_tensors: bool) -> float:
    """Of a clamp, where its operand equals the bound on that side. PyTorch's releases differ, so this one is asked."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),  # not a checkpoint's
    ):
        x = torch.tensor(-1.0 if side == "min" else 1.0, device="cpu", requires_grad=True)
        bounds = {each: -1.0 if each == "min" else 1.0 for each in sides}
        given = {each: x.new_tensor(bound) if are_tensors else bound for each, bound in bounds.items()}
        return torch.autograd.grad(getattr(torch, name)(x, **given), x)[0].item()


def _clamp(name: str, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    bounds = {side: bound for side, bound in (("min", min), ("max", max)) if bound is not None}
    for side, bound in bounds.items():
        slope = _slope_at_bound(name, side, tuple(bounds), isinstance(bound, Node))
        if slope == 0.5:
            x = call("maximum" if side == "min" else "minimum", x, bound)
            continue
        is_beyond = compare("<" if slope else "<=", *((x, bound) if side == "min" else (bound, x)))
        may_be_nan = isinstance(bound, Node) or math.isnan(bound)
        x = where(_logical("|", is_beyond, compare("!=", bound, bound)) if may_be_nan else is_beyond, bound, x)
    return x


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _hardsigmoid(x: Node) -> Node:
    return _hardtanh(x + 3, 0, 6) * (1 / 6)


def _power(base: Operand, exponent: Operand) -> Node:
    base, exponent = number(base), number(exponent)
    if base.kind == "number" and base.detail > 0:
        return call("exp", exponent * math.log(base.detail))
    if exponent.kind != "number":
        raise Obstacle("aten.pow with a tensor for its exponent is not fused")
    power = exponent.detail
    if power in (0.5, -0.5):
        return call("sqrt" if power > 0 else "rsqrt", base)
    if not power.is_integer():
        return call("power", base, power)
    if power <= 0:
        return ONE / _power(base, -power) if power else ONE
    half = _power(base, power // 2)
    return half * half * (base if power % 2 else ONE)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    smooth = _divide(call("softplus", x * beta), beta)
    return smooth if threshold >= 20 else where(x * beta > threshold, x, smooth)  # from 20 on, float32 sees no step


def _logaddexp(x: Node, y: Node) -> Node:
    larger, smaller = where(x < y, y, x), where(x < y, x, y)
    are_both_infinite = _logical("&", compare("==", x, y), compare("==", call("abs", x), math.inf))
    return larger + call("softplus", where(are_both_infinite, 0, smaller - larger))


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return where(x <= 0, call("expm1", where(x <= 0, x, 0) * input_scale) * alpha, x) * scale


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z), which keeps its accuracy below zero
        return x * call("sigmoid", (x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * call("erfc", x * -math.sqrt(0.5)) * 0.5


def _leaky_relu(x: Node, negative_slope: Operand = 0.01) -> Node:
    return where(x > 0, x, x * negative_slope)


def _logical(sign: str, *args: Operand) -> Node:
    return node(sign, *map(truth, args))


_FUNCTIONS = ("sigmoid", "tanh", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "erfc", "abs", "maximum", "minimum")

# By the operator's name. A tensor arrives as a node, and a truth value as 0 or 1.
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(call, name) for name in _FUNCTIONS},
    "add": lambda x, y, alpha=1: number(x) + number(y) * alpha,
    "sub": lambda x, y, alpha=1: number(x) - number(y) * alpha,
    "rsub": lambda x, y, alpha=1: number(y) - x * alpha,
    "mul": lambda x, y: number(x) * y,
    "div": _divide,
    "neg": lambda x: -x,
    "reciprocal": lambda x: ONE / x,
    "pow": _power,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "addcdiv": lambda x, y, z, value=1: x + y / z * value,
    "lerp": lambda start, end, weight: (ONE - weight) * start + end * weight,
    "exp2": partial(_power, 2.0),
    "log2": lambda x: call("log", x) * (1 / math.log(2)),
    "erf": lambda x: call("erf", x),
    "logaddexp": _logaddexp,
    "sign": lambda x: number(x > 0) - (x < 0),
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * call("sigmoid", x),
    "mish": lambda x: x * call("tanh", call("softplus", x)),
    "softplus": _softplus,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "clamp": partial(_clamp, "clamp"),
    "clamp_min": partial(_clamp, "clamp_min"),
    "clamp_max": lambda x, max: _clamp("clamp_max", x, None, max),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lt": partial(compare, "<"),
    "le": partial(compare, "<="),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": partial(compare, "=="),
    "ne": partial(compare, "!="),
    "isnan": lambda x: compare("!=", x, x),
    **dict.fromkeys(("logical_and", "bitwise_and"), partial(_logical, "&")),
    **dict.fromkeys(("logical_or", "bitwise_or"), partial(_logical, "|")),
    **dict.fromkeys(("logical_not", "bitwise_not"), partial(_logical, "~")),
    "detach": lambda x: node("detach", x) if x.kind != "number" else x,
    "_to_copy": lambda x, **options: x,  # the kernels work in float32 throughout
}
