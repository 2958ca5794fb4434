"""Operators that a recording spells out in simpler ones."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..definitions import CELLS
from ..definitions.cell import Cell, Weights
from .values import Obstacle

Table = dict[Any, Callable[..., Any]]


def _stock_cell(cell: Cell, x: Tensor, hx: Any, *weights: Tensor) -> Any:
    w, state = Weights(*weights), (hx,) if cell.states == 1 else tuple(hx)
    if x.is_cuda and torch.is_autocast_enabled("cuda"):  # as autocast does for these operators
        state = tuple(each.to(torch.get_autocast_dtype("cuda")) for each in state)
    state = cell.equations(functional.linear(x, w.w_ih, w.b_ih), state, w)[0]
    return state[0] if cell.states == 1 else state


def _last_axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    wide, eps = input.float(), torch.finfo(torch.float32).eps if eps is None else eps
    scale = ((wide * wide).mean(_last_axes(normalized_shape), keepdim=True) + eps).rsqrt()
    return _affine(wide * scale, weight, None).to(input.dtype)


def _batch_norm(input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, **more: Any):  # type: ignore[no-untyped-def]
    if more.get("training") and running_mean is not None:  # its schema does not say so
        raise Obstacle("batch_norm updates its running statistics at every step")
    if more.get("training") or input.dim() != 2:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, **more)
    scaled = (input - running_mean) * (running_var + more.get("eps", 1e-5)).rsqrt()
    return _affine(scaled, weight, bias).to(input.dtype)


# Replaced where Python calls them, because they become other operators on a GPU than on a CPU.
FUNCTIONS: Table = {
    getattr(torch, f"{cell.torch_operator}_cell"): partial(_stock_cell, cell)
    for cell in CELLS.values()
    if cell.torch_operator
} | {functional.rms_norm: _rms_norm, torch.rms_norm: _rms_norm, functional.batch_norm: _batch_norm}


def _like(make: Callable[..., Tensor], x: Tensor, size: Any = None, *values: Any, **options: Any) -> Tensor:
    """Only the shape is read, so the result does not depend on the state."""
    if options.get("generator") is not None:
        raise Obstacle("the cell draws from a generator of its own")
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    return make(x.shape if size is None else size, *values, dtype=dtype, device=device)


def _filled(value: Any, x: Tensor, size: Any = None, **options: Any) -> Tensor:
    return _like(torch.full, x, size, value, **options)


def _bernoulli(x: Tensor, p: Any = None, **options: Any) -> Tensor:
    return (_like(torch.rand, x, dtype=torch.float32, **options) < (x if p is None else p)).to(x.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), _filled(True, x, dtype=torch.bool)
    kept = _like(torch.rand, x, dtype=torch.float32) < 1 - p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return _split_with_sizes(x, [min(size, x.shape[dim] - start) for start in range(0, x.shape[dim], size)], dim)


def _add_product(bias: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


# By the operator's name. An operator that works in place is looked up without its underscore.
ALWAYS: Table = {
    "addmm": lambda bias, left, right, **scales: _add_product(bias, left.mm(right), **scales),
    "baddbmm": lambda bias, left, right, **scales: _add_product(bias, left.bmm(right), **scales),
    "split": _split,
    "unsafe_split": _split,
    "split_with_sizes": _split_with_sizes,
    "unsafe_split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "stack": lambda parts, dim=0: torch.cat([each.unsqueeze(dim) for each in parts], dim),
    "copy": lambda x, source, non_blocking=False: source.to(x.device, x.dtype).expand(x.shape).clone(),
    "fill": lambda x, value: value.expand(x.shape).clone() if isinstance(value, Tensor) else _filled(value, x),
    "full_like": lambda x, value, **options: _filled(value, x, **options),
    "new_full": lambda x, size, value, **options: _filled(value, x, size, **options),
    **dict.fromkeys(("zero", "zeros_like", "empty_like", "new_zeros", "new_empty"), partial(_filled, 0)),
    **dict.fromkeys(("ones_like", "new_ones"), partial(_filled, 1)),
    "native_dropout": _dropout,
    "bernoulli": _bernoulli,
    "rand_like": partial(_like, torch.rand),
    "randn_like": partial(_like, torch.randn),
    "uniform": lambda x, low=0.0, high=1.0, **options: _like(torch.rand, x, **options) * (high - low) + low,
}

# Those whose arguments mean something else in place. The dispatcher leaves out an argument that equals its default.
IN_PLACE: Table = {
    "normal": lambda x, mean=0.0, std=1.0, **options: _like(torch.randn, x, **options) * std + mean,
    "bernoulli": lambda x, p=0.5, **options: _bernoulli(x, p, **options),
}


def _normalized(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean, scale = x.mean(axes, keepdim=True), (x.var(axes, correction=0, keepdim=True) + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    normal, mean, scale = _normalized(x, _last_axes(shape), eps)
    return _affine(normal, weight, bias).to(x.dtype), mean, scale


def _group_norm(x: Tensor, weight: Any, bias: Any, batch: int, channels: int, _: int, groups: int, eps: float) -> Any:
    normal, mean, scale = _normalized(x.reshape(batch, groups, -1), [-1], eps)
    weight, bias = (each if each is None else each[:, None] for each in (weight, bias))
    result = _affine(normal.reshape(batch, channels, -1), weight, bias).reshape(x.shape).to(x.dtype)
    return result, mean.squeeze(-1), scale.squeeze(-1)


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if ord not in (1, 2):
        raise Obstacle(f"aten.linalg_vector_norm of order {ord} is not fused")
    total = (x.abs() if ord == 1 else x * x).sum(dim, keepdim, dtype=dtype)
    return total if ord == 1 else _root(total)


def _root(squares: Tensor) -> Tensor:
    """With a gradient of zero at zero, as PyTorch gives a norm."""
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


# Only where an operand depends on the state. Outside the loop, PyTorch's own kernel is faster.
IN_THE_LOOP: Table = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "linalg_vector_norm": _vector_norm,
    "std": lambda x, dim=None, **options: _root(x.var(dim, **options)),
    "var_mean": lambda x, dim=None, keepdim=False, **more: (x.var(dim, keepdim=keepdim, **more), x.mean(dim, keepdim)),
    "log_sigmoid_forward": lambda x: (-functional.softplus(-x), x.new_zeros(0)),
    "glu": _glu,
    "mv": lambda matrix, vector: (matrix * vector).sum(-1),
}
