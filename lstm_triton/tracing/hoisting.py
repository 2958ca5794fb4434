"""Computing recorded values in ordinary PyTorch, under autograd. One that varies gets a leading axis of steps."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backend.matmul import linear
from ..torch_internals import fake_tensors
from . import arranging
from .recording import RANDOM, aten
from .values import Obstacle, Value, Varies, in_order, replace_each

STEPS = arranging.fixed(torch.empty(0), torch.device("cpu"))  # stands for the number of steps, which a call gives


def bound(value: Value) -> Callable[..., Any]:
    """The value's operator, as a function of its operands alone."""
    # A view that suited the recorded strides may not suit the real ones.
    function = torch.reshape if value.name in ("view", "_unsafe_view") else value.operator
    # So strides do not matter, and channels_last would not suit one more axis.
    kwargs = {name: each for name, each in value.kwargs.items() if name != "memory_format"}
    args, count = value.args, len(value.operands)
    if list(args[:count]) == value.operands:
        rest = args[count:]
        return lambda *operands: function(*operands, *rest, **kwargs)

    def run(*operands: Tensor) -> Any:
        remaining = iter(operands)
        filled = replace_each(Value, lambda _: next(remaining), (args, kwargs))
        return function(*filled[0], **filled[1])

    return run


def is_projection(value: Value) -> bool:
    return value.name == "mm" and [each.varies for each in value.args] == [Varies.BY_STEP, Varies.NEVER]


def _ignores_leading_axes(value: Value) -> bool:
    stepped = [each for each in value.operands if each.varies]
    if not value.name or value.operator is operator.getitem:
        return True
    if value.name == "native_layer_norm":
        return stepped == [value.args[0]]
    is_elementwise = torch.Tag.pointwise in value.operator.tags or value.name in ("_to_copy", "detach")
    return is_elementwise and all(len(each.shape) == len(value.shape) > 0 for each in stepped)


def _mapped(value: Value) -> Callable[..., Any]:
    """It is tried at once, while the loop can still take over."""
    function = torch.vmap(bound(value), tuple(0 if each.varies else None for each in value.operands))
    try:
        with fake_tensors():
            shapes = [(2,) * bool(each.varies) + each.shape for each in value.operands]
            function(
                *[
                    torch.empty(shape, dtype=each.dtype, device=each.device)
                    for shape, each in zip(shapes, value.operands, strict=True)
                ]
            )
    except RuntimeError as error:
        raise Obstacle(f"{value.operator} cannot take all the steps at once") from error
    return function


def _for_all_steps(value: Value, exact: bool) -> tuple[Callable[..., Any], list[Value]]:
    """A function and its operands. `vmap` would do for all, but takes several times as long on the host."""
    if value.operator in RANDOM:
        return lambda steps: value.operator((steps, *value.shape), **value.kwargs), [STEPS]
    if value.name == "embedding" and any(value.args[3:4]) and value.varies and value.requires_grad:
        raise Obstacle("aten.embedding with scale_grad_by_freq counts the indices of each step apart")
    if is_projection(value):
        return partial(linear, exact=exact), [value.args[0], arranging.transposed(value.args[1])]
    if not value.varies or _ignores_leading_axes(value):
        return bound(value), value.operands
    return _mapped(value), value.operands


class Hoisted:
    """Computes `results` from the `given` tensors, of which the inputs are time-major."""

    def __init__(self, given: Sequence[Value], results: Sequence[Value], exact: bool) -> None:
        slots = {value: index for index, value in enumerate([STEPS, *given])}
        recipes: dict[Value, tuple[Callable[..., Any], list[Value]]] = {}

        def operands(value: Value) -> list[Value]:
            if value not in slots:
                recipes[value] = _for_all_steps(value, exact)
            return [] if value in slots else recipes[value][1]

        self.work: list[tuple[Callable[..., Any], list[int]]] = []
        for value in in_order(results, operands):
            if value not in slots:
                self.work.append((recipes[value][0], [slots[each] for each in recipes[value][1]]))
                slots[value] = len(given) + len(self.work)
        self.results = [slots[each] for each in results]

    def __call__(self, steps: int, given: Sequence[Tensor]) -> list[Tensor]:
        found: list[Any] = [steps, *given]
        for function, operands in self.work:
            found.append(function(*[found[slot] for slot in operands]))
        return [found[slot] for slot in self.results]


def draws(results: Sequence[Value]) -> list[Value]:
    return [each for each in in_order(results, operator.attrgetter("operands")) if each.operator in RANDOM]


def replay(results: Sequence[Value], known: dict[Value, Any]) -> list[Tensor]:
    """One step, exactly as it was recorded."""
    for value in in_order(results, lambda each: () if each in known else each.operands):
        if value not in known:
            known[value] = bound(value)(*[known[each] for each in value.operands])
    return [known[each] for each in results]


def projection(x: Value, weight: Value) -> Value:
    back = arranging.derived(aten.t.default, weight.shape[::-1], weight)
    return arranging.derived(aten.mm.default, (x.shape[0], weight.shape[0]), x, back)
