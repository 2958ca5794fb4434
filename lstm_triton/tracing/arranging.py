"""More values, outside the loop, that bring the cell's tensors into the kernels' order. Most cells need none.

Their operators are plain functions that count axes from the end, so they take all steps at once as they are.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from .values import Value, Varies, values_in

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def derived(function: Callable[..., Tensor], shape: Sequence[int], *args: Any, **changes: Any) -> Value:
    operands = list(values_in(args))
    facts: dict[str, Any] = {
        "dtype": operands[0].dtype,
        "device": operands[0].device,
        "varies": max(each.varies for each in operands),
        "requires_grad": any(each.requires_grad for each in operands),
    }
    return Value(function, args, tuple(shape), **(facts | changes))


def fixed(tensor: Tensor, device: torch.device) -> Value:
    with torch.inference_mode(False):
        tensor = tensor.to(device, copy=True)
    return Value(lambda: tensor, (), tuple(tensor.shape), tensor.dtype, device, Varies.NEVER, False)


def _reshape_last(tensor: Tensor, count: int, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(*tensor.shape[: tensor.dim() - count], *shape)


def reshaped(value: Value, *shape: int) -> Value:
    return value if value.shape == shape else derived(_reshape_last, shape, value, len(value.shape), shape)


def converted(value: Value, dtype: torch.dtype, device: torch.device) -> Value:
    if (value.dtype, value.device) == (dtype, device):
        return value
    return derived(Tensor.to, value.shape, value, device, dtype, dtype=dtype, device=device)


def as_floats(value: Value, device: torch.device) -> Value:
    return converted(value, value.dtype if value.dtype in FLOATS else torch.float32, device)


def swapped(value: Value, one: int, other: int) -> Value:
    shape = list(value.shape)
    shape[one], shape[other] = shape[other], shape[one]
    return derived(torch.transpose, shape, value, one, other)


def transposed(matrix: Value) -> Value:
    """`nn.Linear` has transposed its weight already."""
    is_turned = matrix.name == "t" or (matrix.name == "permute" and list(matrix.args[1]) == [1, 0])
    return matrix.args[0] if is_turned else _transposed(matrix)


@lru_cache(64)  # as below: equal requests must give the same value
def _transposed(matrix: Value) -> Value:
    return swapped(matrix, -1, -2)


def _resized(value: Value, axis: int, size: int) -> list[int]:
    shape = list(value.shape)
    shape[axis] = size
    return shape


def _repeat(tensor: Tensor, axis: int, count: int) -> Tensor:
    return tensor.expand([count if each == axis else -1 for each in range(-tensor.dim(), 0)])


def _index(tensor: Tensor, axis: int, positions: Tensor) -> Tensor:
    return tensor[..., positions] if axis == -1 else tensor[..., positions, :]


def picked(value: Value, axis: int, positions: Any) -> Value:
    """The elements at those positions along the last axis, -1, or the one before, -2."""
    positions = numpy.asarray(positions)
    first, count = int(positions[0]), len(positions)
    shape = _resized(value, axis, count)
    if numpy.array_equal(positions, first + numpy.arange(count)):
        return value if count == value.shape[axis] else derived(torch.narrow, shape, value, axis, first, count)
    if (positions == first).all():
        return derived(_repeat, shape, picked(value, axis, [first]), axis, count)
    # Where positions repeat, `index_select` would add up its gradient in no fixed order.
    function = torch.index_select if len(numpy.unique(positions)) == count else _index
    return derived(function, shape, value, axis, fixed(torch.from_numpy(positions), value.device))


def joined(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype
    for each in parts:
        dtype = torch.promote_types(dtype, each.dtype)
    shape = _resized(parts[0], axis, sum(each.shape[axis] for each in parts))
    return derived(torch.cat, shape, list(parts), axis, dtype=dtype)


def by_head(vectors: Sequence[tuple[Value, Sequence[int]]], axis: int, heads: int) -> Value:
    """Vectors, each given by a source and positions in it, in the order [heads, vectors, units] along the axis."""
    sources = list(dict.fromkeys(source for source, _ in vectors))
    starts = dict(zip(sources, accumulate([each.shape[axis] for each in sources], initial=0), strict=False))
    positions = numpy.array([numpy.add(each, starts[source]) for source, each in vectors])
    return picked(joined(sources, axis), axis, positions.reshape(len(vectors), heads, -1).swapaxes(0, 1).ravel())


def by_sample(value: Value, batch: int, stride: int) -> Value:
    """[batch, a sample's elements], from a tensor that is [..., batch, stride], or with no stride the same for all."""
    if not stride:
        return picked(reshaped(value, 1, value.size), -2, [0] * batch)
    if (outer := value.size // (batch * stride)) > 1:
        value = swapped(reshaped(value, outer, batch, stride), -3, -2)
    return reshaped(value, batch, outer * stride)


@lru_cache(64)
def weight_columns(matrix: Value, first: int, count: int) -> Value:
    """[all the matrices' rows, count], with zeros beyond the last column. The kernels do autocast's rounding."""
    while matrix.name == "_to_copy" and matrix.args[0].dtype in FLOATS and matrix.args[0].device == matrix.device:
        matrix = matrix.args[0]
    depth = matrix.shape[-1]
    matrix = picked(reshaped(matrix, matrix.size // depth, depth), -1, range(first, min(first + count, depth)))
    missing = count - matrix.shape[1]
    return derived(pad, (matrix.shape[0], count), matrix, (0, missing)) if missing else matrix


@lru_cache(64)
def block_diagonal(matrix: Value, rows: tuple[int, ...], heads: int) -> Value:
    shape = len(rows), len(rows)
    return derived(lambda blocks: torch.block_diag(*blocks.chunk(heads)), shape, picked(matrix, -2, rows))
