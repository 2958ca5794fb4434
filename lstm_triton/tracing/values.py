"""The tensors of a recorded step, and how each was computed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from math import prod
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")


class Obstacle(Exception):
    """Why a cell cannot be fused."""


class Varies(IntEnum):
    NEVER = 0  # a function of the parameters and the constants
    BY_STEP = 1  # and of the step's input, or of random numbers
    WITH_STATE = 2


@dataclass(eq=False, repr=False)
class Value:
    operator: Any  # None for a tensor that the call gives
    args: tuple[Any, ...]
    shape: tuple[int, ...]  # at one step
    dtype: torch.dtype
    device: torch.device
    varies: Varies
    requires_grad: bool
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # a given tensor's name
    fault: str = ""  # why the step's results may not depend on it

    @property
    def name(self) -> str:
        """The operator's, less its overload: "add" for aten.add.Tensor."""
        if self.operator is torch.ops.aten.view.dtype:  # which is no reshape
            return "view_dtype"
        return getattr(getattr(self.operator, "overloadpacket", None), "__name__", "")

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def operands(self) -> list["Value"]:
        return list(values_in((self.args, self.kwargs)))


def values_in(arguments: Any) -> Iterator[Value]:
    if isinstance(arguments, Value):
        yield arguments
    elif isinstance(arguments, tuple | list | dict):
        for each in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from values_in(each)


def replace_each(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """An operator's arguments, with `function` applied to those of that kind, in the order of `values_in`."""
    if isinstance(arguments, kind):
        return function(arguments)
    if isinstance(arguments, dict):
        return {name: replace_each(kind, function, each) for name, each in arguments.items()}
    if isinstance(arguments, tuple | list):
        return [replace_each(kind, function, each) for each in arguments]
    return arguments


def in_order(results: Iterable[Item], operands: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """The results and all that they are computed from, each after its operands."""
    found: dict[Item, None] = {}

    def visit(item: Item) -> None:
        if item not in found:
            for operand in operands(item):
                visit(operand)
            found[item] = None

    for result in results:
        visit(result)
    return list(found)
