"""A lowered step with its arguments in the kernels' order, and the values outside the loop that supply them."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import torch

from . import arranging
from .hoisting import is_projection, projection
from .lowering import Column, Lowering, MixedHeads
from .nodes import Node, ancestry, node, substitute
from .recording import Recording
from .values import Obstacle, Value, Varies, in_order

MOST_GATES = 16  # of one operand; and vectors in the output


def _grouped(nodes: Iterable[Node], key: Callable[[Node], Any]) -> dict[Any, list[Node]]:
    groups: dict[Any, list[Node]] = {}
    for each in nodes:
        groups.setdefault(key(each), []).append(each)
    return groups


def _check_shapes(recording: Recording, states: list[Value]) -> None:
    for index, (old, new) in enumerate(zip(states, recording.new_states, strict=True)):
        if len(old.shape) != 2 or not old.size or old.dtype not in arranging.FLOATS:
            raise Obstacle(f"state[{index}] is {old.dtype} {list(old.shape)}, not [batch, hidden] in floating point")
        if new.shape != old.shape or new.dtype not in arranging.FLOATS or old.device != states[0].device:
            raise Obstacle(f"the step changes the shape, the type or the device of state[{index}]")
    shape, widest = recording.output.shape, max(each.shape[1] for each in states)
    if len(shape) != 2 or shape[0] != states[0].shape[0] or not 0 < shape[1] <= MOST_GATES * widest:
        raise Obstacle(f"the step's output is {list(shape)}, not [batch, at most {MOST_GATES} times the state's width]")
    if recording.output.dtype not in arranging.FLOATS:
        raise Obstacle(f"the step's output is {recording.output.dtype}")


class Program:
    """`states` begin with the operand of a resident loop, and end with the constants."""

    def __init__(self, recording: Recording) -> None:
        own_states = [each for each in recording.given if each.varies == Varies.WITH_STATE]
        _check_shapes(recording, own_states)
        results = [recording.output, *recording.new_states]
        try:
            lowering = Lowering(own_states, whole=False)
            self.outputs, *new = map(lowering.vectors_of, results)
        except MixedHeads:
            lowering = Lowering(own_states, whole=True)
            self.outputs, *new = map(lowering.vectors_of, results)
        self.batch, self.width, self.heads = lowering.batch, lowering.width, lowering.heads or 1
        self.device, dtypes = own_states[0].device, lowering.product_dtypes or {own_states[0].dtype}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self._rank = dict(zip(in_order([*recording.given, *results], lambda each: each.operands), count()))

        leaves = [node("state", detail=each) for each in own_states]
        self.new_states = {leaf: after for leaf, (after,) in zip(leaves, new, strict=True)}
        self.initial = {
            leaf: self._widened(leaf.detail, after.dtype)
            for leaf, after in zip(leaves, recording.new_states, strict=True)
        }
        self.operand = self._carry_operand()
        constants = self._of_kind("constant")
        self.new_states |= {each: each for each in constants}
        self.initial |= {each: self._column(each.detail) for each in constants}
        self.states = sorted(self.new_states, key=lambda each: each is not self.operand)
        self.constants, self.own_states = len(constants), [self.states.index(each) for each in leaves]

        self.products = _grouped(self._sorted("gate"), lambda gate: gate.args[0])
        if any(len(gates) > MOST_GATES for gates in self.products.values()):
            raise Obstacle(f"aten.mm gives more than {MOST_GATES} times the state's width")
        self.inputs = self._sorted("input")
        self.vector_groups = list(_grouped(self._sorted("vector"), lambda each: each.detail.source).values())
        self.vectors = [each for group in self.vector_groups for each in group]
        self.has_sums = bool(self._of_kind("sum") or self._of_kind("spread"))

    def _of_kind(self, kind: str) -> list[Node]:
        return [each for each in ancestry([*self.new_states.values(), *self.outputs]) if each.kind == kind]

    def _sorted(self, kind: str) -> list[Node]:
        """As they lie in the cell's tensors, which then need no rearranging."""
        nodes = self._of_kind(kind)
        for each in nodes:
            self._rank.setdefault(each.detail.source, len(self._rank))
        return sorted(nodes, key=lambda each: (self._rank[each.detail.source], each.detail.positions))

    def _widened(self, state: Value, new_dtype: torch.dtype) -> Value:
        state = arranging.converted(state, torch.promote_types(state.dtype, new_dtype), self.device)
        return arranging.picked(state, -1, [min(unit, state.shape[1] - 1) for unit in range(self.width)])

    def _by_sample(self, source: Value, stride: int) -> Value:
        if source.dtype == torch.bool:  # in a type that widens nothing that it is joined to
            source = arranging.converted(source, self.dtype, self.device)
        return arranging.by_sample(arranging.as_floats(source, self.device), self.batch, stride)

    def _column(self, column: Column) -> Value:
        return arranging.picked(self._by_sample(column.source, column.sample_stride), -1, column.positions)

    def _scaled_state(self, value: Node) -> Value | None:
        """Its initial value, if it is a state times factors that never change, as h * mask is."""
        if value.kind != "*":
            return self.initial.get(value)
        for scaled, factor in (value.args, value.args[::-1]):
            if factor.kind in ("number", "vector", "constant") and (start := self._scaled_state(scaled)):
                by = factor.detail if factor.kind == "number" else self._column(factor.detail)
                dtype = torch.promote_types(start.dtype, getattr(by, "dtype", start.dtype))
                return arranging.derived(torch.mul, start.shape, start, by, dtype=dtype, varies=Varies.NEVER)
        return None

    def _carry_operand(self) -> Node | None:
        """A resident loop multiplies its first state. A masked state becomes one more, made by the step before."""
        products = self._of_kind("product")
        if len(products) != 1 or not (start := self._scaled_state(operand := products[0].args[0])):
            return None
        if operand.kind == "state":
            return operand
        leaf = node("state", detail=start)
        self.outputs, new = (
            substitute(list(each), {operand: leaf}) for each in (self.outputs, self.new_states.values())
        )
        self.new_states = dict(zip(self.new_states, new, strict=True))
        self.new_states[leaf], self.initial[leaf] = substitute([operand], self.new_states)[0], start
        return leaf

    def weight(self) -> Value | None:
        """[heads, every product's gates, units, units]."""
        rows = [gate.detail for gates in self.products.values() for gate in gates]
        return arranging.by_head(rows, -2, self.heads) if rows else None

    def input_buffer(self) -> Value | None:
        """[steps, batch, heads, inputs, units]. Projections of one tensor become one, with its rows in that order."""
        columns: list[Column] = [each.detail for each in self.inputs]
        if not columns:
            return None
        sources = [each.source for each in columns]
        if all(is_projection(each) and each.shape[0] == self.batch for each in sources):
            lefts = {each.args[0] for each in sources}
            if len(lefts) == 1 and all(each.sample_stride == each.source.shape[1] for each in columns):
                rows = [(arranging.transposed(each.source.args[1]), each.positions) for each in columns]
                return projection(lefts.pop(), arranging.by_head(rows, -2, self.heads))
        flat = {each[:2]: self._by_sample(each.source, each.sample_stride) for each in columns}
        return arranging.by_head([(flat[each[:2]], each.positions) for each in columns], -1, self.heads)

    def vector_buffer(self, group: list[Node]) -> Value:
        """[heads, the group's vectors, units], in any shape."""
        source = arranging.as_floats(group[0].detail.source, self.device)
        flat = arranging.reshaped(source, source.size)
        arranged = arranging.by_head([(flat, each.detail.positions) for each in group], -1, self.heads)
        return source if arranged is flat else arranged
