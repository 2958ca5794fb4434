"""A user's subclass of a stock layer, with our layer slipped in between the two.

For `class Mine(nn.LSTM)`, that is a class with the bases `(Mine, lstm_triton.LSTM)`. Python then looks a method up in
`Mine`, in ours and in `nn.LSTM`, in that order, so `super().forward` in `Mine` is ours.
"""

import dis
import inspect
import types
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Generic

from torch import nn

# What torch.nn's forward calls on its module, and ours does not.
_STOCK_HELPERS = (
    "check_forward_args",
    "check_input",
    "check_hidden_size",
    "get_expected_hidden_size",
    "get_expected_cell_size",
    "permute_hidden",
)


@cache
def interpose(theirs: type, ours: type) -> type:
    members = {"__module__": __name__, "__doc__": theirs.__doc__, "__reduce_ex__": _reduce}
    return types.new_class(theirs.__name__, (theirs, ours), exec_body=lambda namespace: namespace.update(members))


def original(cls: type) -> type | None:
    """The user's class, if `interpose` made this one."""
    return cls.__bases__[0] if vars(cls).get("__reduce_ex__") is _reduce else None


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle finds a class by its name, and this one has none of its own."""
    return blank_instance, type(module).__bases__, module.__getstate__()


def blank_instance(theirs: type, ours: type) -> Any:
    """Stored pickles name this function."""
    return object.__new__(interpose(theirs, ours))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _with_nested(constant)


def _code_of(classes: Sequence[type]) -> list[types.CodeType]:
    """Of the classes' own methods, and of the functions, lambdas and comprehensions inside them."""
    methods = [inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each)]
    return [code for each in methods if inspect.isfunction(each) for code in _with_nested(each.__code__)]


def uses_flat_weights(cls: type) -> bool:
    """As weight drop may, in a subclass or in a module around the layer. Only torch.nn's forward reads them."""
    users = [each for each in cls.__mro__ if each not in (nn.LSTM, nn.GRU, nn.RNN, *nn.RNNBase.__mro__)]
    return any("_flat_weights" in code.co_names for code in _code_of(users))


def _reaches_stock_forward(before_stock: Sequence[type]) -> bool:
    """Each `forward` must pass the call on, from its own class or from a helper in a class without one."""
    helpers = [each for each in before_stock if "forward" not in vars(each)]
    return all(
        any({"super", "forward"} <= set(code.co_names) for code in _code_of([each, *helpers]))
        for each in before_stock
        if each not in helpers
    )


def _calls_super_of_self(code: types.CodeType) -> bool:
    """`super(type(self), self)` and `super(self.__class__, self)` recurse for ever in an instance of a subclass."""
    names = [each.argval for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    return not {("super", "type"), ("super", "__class__")}.isdisjoint(pairwise(names))


def obstacle(module: nn.Module, theirs: type, stock: type, ours: type) -> str | None:
    """Why our layer under this subclass would not run, or would compute something else."""
    before_stock = theirs.__mro__[: theirs.__mro__.index(stock)]
    if not _reaches_stock_forward(before_stock):
        return "does not call super().forward"
    if uses_flat_weights(theirs):
        return "uses _flat_weights, which only torch.nn's forward reads"
    if any(_calls_super_of_self(code) for code in _code_of(before_stock) if code.co_name != "__init__"):
        return "calls super with the class of self, which would recurse in a subclass"
    for name in _STOCK_HELPERS:
        if hasattr(stock, name) and getattr(theirs, name) is not getattr(stock, name):
            return f"overrides {name}, which only torch.nn's forward calls"
    added_by_us = {name for each in ours.__mro__ if each not in (*stock.__mro__, Generic) for name in vars(each)}
    for name in sorted(added_by_us - set(dir(stock))):
        if not name.startswith("__") and hasattr(module, name):
            return f"has its own {name}, a name that lstm_triton.{ours.__name__} needs"
    try:
        interpose(theirs, ours)
    except Exception as error:  # their `__init_subclass__` or metaclass may raise anything
        return f"cannot share a subclass with ours ({error})"
    return None
