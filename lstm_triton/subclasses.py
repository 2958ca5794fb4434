"""A user's subclass of a stock layer, with our layer slipped in between the two.

For `class Mine(nn.LSTM)`, that is a class with the bases `(Mine, lstm_triton.LSTM)`. Python then looks a method up in
`Mine`, in ours and in `nn.LSTM`, in that order, so `super().forward` in `Mine` is ours.
"""

import inspect
import types
from functools import cache
from typing import Any, Generic

from torch import nn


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


def _names_used(cls: type) -> list[set[str]]:
    """The globals and attributes that each of the class's own methods mentions."""
    methods = [inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each)]
    return [set(each.__code__.co_names) for each in methods if inspect.isfunction(each)]


def obstacle(module: nn.Module, theirs: type, stock: type, ours: type) -> str | None:
    """Why our layer under this subclass would not run, or would compute something else."""
    added_by_them = [each for each in theirs.__mro__ if each not in stock.__mro__]
    methods = [names for each in added_by_them for names in _names_used(each)]
    overrides = inspect.getattr_static(theirs, "forward") is not inspect.getattr_static(stock, "forward")
    if overrides and not any({"super", "forward"} <= names for names in methods):
        return "does not call super().forward"
    if any("_flat_weights" in names for names in methods):
        return "uses _flat_weights, which only torch.nn's forward reads"
    added_by_us = {name for each in ours.__mro__ if each not in (*stock.__mro__, Generic) for name in vars(each)}
    for name in sorted(added_by_us - set(dir(stock))):
        if not name.startswith("__") and hasattr(module, name):
            return f"has its own {name}, a name that lstm_triton.{ours.__name__} needs"
    try:
        interpose(theirs, ours)
    except TypeError as error:
        return f"cannot share a subclass with ours ({error})"
    return None
