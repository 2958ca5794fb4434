"""From recorded tensors to nodes.

It works back from the new state, and asks each tensor for one element for every sample and unit. A request is an array
[samples, units] of positions in the tensor, flattened. Views and `cat` only change the positions, so any way of cutting
a tensor into gates and heads comes out the same. The step can be fused if each request that reaches a state asks for
the unit's own element. A few of the samples stand for the batch.

A vector that is narrower than the widest state repeats its last unit, and a product or a sum leaves those out.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy import ndarray

from . import arranging
from .elementwise import RULES
from .nodes import ZERO, Node, node, number, tensor, total, truth, where
from .values import Obstacle, Value, Varies, replace_each

MOST_PARTS = 16  # vectors in one product's operand, or in one sum
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "clone"}
_VIEWS = {"t", "transpose", "permute", "expand", "slice", "select"}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bool)


class Column(NamedTuple):
    """A vector out of a tensor that does not depend on the state."""

    source: Value
    sample_stride: int  # zero if all samples read the same
    positions: tuple[int, ...]  # among a sample's elements


class Rows(NamedTuple):
    """Those of a weight matrix that make one gate."""

    source: Value
    positions: tuple[int, ...]


class _Misplaced(Exception):
    """A unit asks for another unit's state, or another sample's. Its arguments are the operators on the way."""


class MixedHeads(Obstacle):
    """The step's products and sums do not divide the units in the same way."""


def _strided(positions: ndarray, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> ndarray:
    coordinates = numpy.unravel_index(positions, shape) if len(shape) else ()
    return sum(map(operator.mul, coordinates, strides), numpy.full_like(positions, offset))


def _meta(value: Value) -> torch.Tensor:
    return torch.empty(value.shape, device="meta")


def _is_subnormal(argument: object) -> bool:
    """The kernels would take it for zero, and an epsilon would no longer guard a logarithm or a division."""
    return isinstance(argument, float) and 2.0**-150 < abs(argument) < 2.0**-126


def _literal(value: Value) -> float | None:
    if value.name in ("zeros", "ones"):
        return float(value.name == "ones")
    return value.args[value.name == "full"] if value.name in ("full", "scalar_tensor") else None


class Lowering:
    def __init__(self, states: Sequence[Value], whole: bool) -> None:
        """`whole` treats the units as one head, whatever the products and sums are."""
        self.states, self.whole = states, whole
        self.batch, self.width = states[0].shape[0], max(each.shape[1] for each in states)
        probes = (0, 1, 2, self.batch // 3, self.batch // 2, self.batch - 2, self.batch - 1)
        self.samples = numpy.unique(numpy.clip(probes, 0, self.batch - 1))[:, None]
        self.heads: int | None = None
        self.product_dtypes: set[torch.dtype] = set()
        self._found: dict[tuple[Value, bytes], Node] = {}

    def own_positions(self, value: Value, first: int = 0) -> ndarray:
        width = value.shape[1]
        return self.samples * width + numpy.minimum(first + numpy.arange(self.width), width - 1)

    def vectors_of(self, value: Value) -> list[Node]:
        """Side by side, they make a [batch, any width] result of the step."""
        try:
            return [
                self.lower(value, self.own_positions(value, first)) for first in range(0, value.shape[1], self.width)
            ]
        except _Misplaced as error:
            suspects = [each for each in error.args if each.name not in ("mm", "bmm")] or error.args
            names = " or ".join(list(dict.fromkeys(str(each.operator) for each in suspects))[:4]) or "aten.view"
            raise Obstacle(f"{names} moves the state's values between units or samples") from None

    def lower(self, value: Value, positions: ndarray) -> Node:
        key = value, positions.tobytes()
        if key not in self._found:
            self._found[key] = number(self._lower(value, positions))
        return self._found[key]

    def _lower(self, value: Value, positions: ndarray) -> Node:
        if value.name in _RESHAPES:
            return self.lower(value.args[0], positions)
        if value.varies != Varies.WITH_STATE and value.name not in _VIEWS:
            return self._from_outside(value, positions)
        if value.operator is None:
            if not numpy.array_equal(positions, self.own_positions(value)):
                raise _Misplaced
            return node("state", detail=value)
        if value.varies == Varies.WITH_STATE and (value.dtype not in _DTYPES or value.device != self.states[0].device):
            raise Obstacle(f"{value.operator} gives {value.dtype} on {value.device}, which the kernels do not")
        if value.name in RULES:
            return self._elementwise(value, positions)
        try:
            if value.name in _VIEWS:
                view = value.operator(_meta(value.args[0]), *value.args[1:], **value.kwargs)
                return self.lower(value.args[0], _strided(positions, view.shape, view.stride(), view.storage_offset()))
            if value.name == "cat":
                return self._part_of_cat(value, positions)
            if value.name in ("mm", "bmm"):
                return self._product(value, positions)
            if value.name in ("sum", "mean", "var"):
                return self._reduction(value, positions)
        except _Misplaced as error:
            raise _Misplaced(value, *error.args) from None
        raise Obstacle(
            f"{value.args[0].operator if value.operator is operator.getitem else value.operator} is not fused"
        )

    def _elementwise(self, value: Value, positions: ndarray) -> Node:
        def broadcast(operand: Value) -> Node:
            return self.lower(operand, _strided(positions, value.shape, _meta(operand).expand(value.shape).stride()))

        args, kwargs = replace_each(Value, broadcast, (value.args, value.kwargs))
        numbers = [each.detail if isinstance(each, Node) else each for each in (*args, *kwargs.values())]
        for each in filter(_is_subnormal, numbers):
            raise Obstacle(f"{value.operator} has {each:.3g}, and the kernels' least positive number is 1.2e-38")
        result = RULES[value.name](*args, **kwargs)
        return truth(result) if value.dtype == torch.bool else result

    def _from_outside(self, value: Value, positions: ndarray) -> Node:
        if (literal := _literal(value)) is not None:
            return number(torch.tensor(literal, dtype=torch.float64).to(value.dtype).item())
        is_cast = value.name == "_to_copy" and value.dtype in _DTYPES[:3] and value.args[0].dtype in _DTYPES
        is_biased = value.name == "add" and [each.name for each in value.operands if each.varies] == ["mm"]
        if is_biased or (is_cast and not value.varies):  # the loop does these for nothing
            return self._elementwise(value, positions)
        first = positions[0]
        stride = int(positions[1, 0] - first[0]) if self.batch > 1 else value.size * (value.varies == Varies.BY_STEP)
        if stride < 0 or not numpy.array_equal(positions, first + self.samples * stride):
            raise _Misplaced
        if stride:  # the tensor is [..., batch, stride]
            if value.size % (self.batch * stride) or (first // stride % self.batch).any():
                raise _Misplaced
            first = first // (self.batch * stride) * stride + first % stride
        kind = "input" if value.varies else "constant" if stride else "vector"
        return node(kind, detail=Column(value, stride, tuple(first.tolist())))

    def _part_of_cat(self, value: Value, positions: ndarray) -> Node:
        axis, start = (*value.args[1:], 0)[0], 0
        coordinates = list(numpy.unravel_index(positions, value.shape))
        along = coordinates[axis]
        for part in [each for each in value.args[0] if each.size]:
            if start <= along.min() and along.max() < start + part.shape[axis]:
                coordinates[axis] = along - start
                return self.lower(part, numpy.asarray(numpy.ravel_multi_index(coordinates, part.shape)))
            start += part.shape[axis]
        raise _Misplaced

    def _heads_of(self, starts: ndarray) -> int:
        """How many equal runs of units read from the same place."""
        heads = 1 + int((starts[:, 1:] != starts[:, :-1]).any(0).sum())
        if self.width % heads or not numpy.array_equal(
            starts, starts[:, :: self.width // heads].repeat(self.width // heads, 1)
        ):
            raise _Misplaced
        return heads

    def _agree_on(self, heads: int, value: Value) -> None:
        heads = 1 if self.whole else heads
        if self.heads not in (None, heads):
            raise MixedHeads(f"{value.operator} has {heads} heads, and the rest of the step {self.heads}")
        self.heads = heads

    def _parts(self, value: Value, starts: ndarray, offsets: ndarray, size: int) -> list[Node]:
        """The elements at `offsets` from each head's start, as vectors with `size` units in a head."""
        if len(offsets) > MOST_PARTS * size:
            raise Obstacle(f"a product or a sum reads more than {MOST_PARTS} times the state's width, or other samples")
        unit = numpy.arange(self.width) % size
        firsts = range(0, len(offsets), size)
        return [self.lower(value, starts + offsets[numpy.minimum(first + unit, len(offsets) - 1)]) for first in firsts]

    def _product(self, value: Value, positions: ndarray) -> Node:
        left, right = value.args
        if Varies.NEVER not in (left.varies, right.varies):
            raise Obstacle(f"{value.operator} multiplies the state by a matrix that changes from step to step")
        (rows, depth), columns = left.shape[-2:], right.shape[-1]
        group, row, column = positions // (rows * columns), positions // columns % rows, positions % columns
        if left.varies:
            data, starts, offsets = left, (group * rows + row) * depth, numpy.arange(depth)
            matrix, lines = arranging.transposed(right), group * columns + column
        else:
            data, starts, offsets = right, group * depth * columns + column, numpy.arange(depth) * columns
            matrix, lines = left, group * rows + row
        if (lines != lines[0]).any():
            raise Obstacle(f"{value.operator} mixes samples, or gives each a matrix of its own")
        heads = self._heads_of(starts)
        self._agree_on(heads, value)
        self.product_dtypes.add(value.dtype)
        size, chosen, gates = self.width // heads, tuple(lines[0].tolist()), []
        for index, operand in enumerate(self._parts(data, starts, offsets, size)):
            source = Rows(arranging.weight_columns(matrix, index * size, size), chosen)
            if heads != self.heads:
                source = Rows(arranging.block_diagonal(*source, heads), tuple(range(self.width)))
            gates.append(node("gate", node("product", tensor(operand)), detail=source))
        return total(gates)

    def _units_where(self, chosen: ndarray) -> Node:
        source = arranging.fixed(torch.from_numpy(chosen).float(), self.states[0].device)
        return node("vector", detail=Column(source, 0, tuple(range(self.width))))

    def _reduction(self, value: Value, positions: ndarray) -> Node:
        source, dims = value.args[0], (*value.args[1:], None)[0]
        axes = {axis % len(source.shape) for axis in dims or range(len(source.shape))}
        layout = list(enumerate(zip(source.shape, _meta(source).stride(), strict=True)))
        kept, summed = ([pair for axis, pair in layout if (axis in axes) == wanted] for wanted in (False, True))
        starts, count = (
            _strided(positions, [size for size, _ in kept], [step for _, step in kept]),
            source.size // value.size,
        )
        heads = self._heads_of(starts)
        size = self.width // heads
        parts = self._parts(source, starts, _strided(numpy.arange(count), *zip(*summed, strict=True)), size)
        if size > 1:
            self._agree_on(heads, value)
        unit = numpy.arange(self.width)
        real = self._units_where(unit % size < count % size) if count % size else None
        of_head = (
            [self._units_where(unit // size == head) for head in range(heads)]
            if self.whole and heads > 1 < size
            else []
        )

        def add_up(terms: list[Node]) -> Node:
            each = total(terms if real is None else [*terms[:-1], where(real, terms[-1], ZERO)])
            if of_head:
                return total(where(own, node("sum", where(own, each, ZERO)), ZERO) for own in of_head)
            return each if size == 1 else node("sum", tensor(each))

        mean = add_up(parts) * (1 / count)
        if value.name != "var":
            return mean if value.name == "mean" else add_up(parts)
        if real is not None or of_head or size == 1:
            squares = add_up([(each - mean) * (each - mean) for each in parts])
        else:  # about each unit's own mean, and those about the whole's, so that nothing has to wait for the latter
            own = total(parts) * (1 / len(parts))
            within = total((each - own) * (each - own) for each in parts) * len(parts) if len(parts) > 1 else ZERO
            spread = node("spread", tensor(total(parts)), within) * (1 / len(parts))
            squares = node("squares", spread, detail=(mean, *parts))
        correction = value.kwargs.get("correction")
        return squares * (number(1) / max(count - (1 if correction is None else correction), 0))
