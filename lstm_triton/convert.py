"""Swapping stock recurrent modules for ours and back.

Only each module's class changes, so parameters, hooks, buffers and every outside reference to it stay as they are.
"""

import warnings
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from . import subclasses
from .cell_modules import GRUCell, LSTMCell, RNNCell
from .modules import GRU, LSTM, RNN, FusedLayer
from .torch_internals import drop_computed_weights

Model = TypeVar("Model", bound=nn.Module)
_FUSED: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNNCell: RNNCell,
}
_STOCK = {fused: stock for stock, fused in _FUSED.items()}
# accelerate wraps `forward` on the instance and keeps the bound method here. Removing its hook leaves it in `forward`.
_BOUND_FORWARDS = ("_old_forward", "forward")
_TRY_PATCH = "lstm_triton.patch() reaches every call of PyTorch's recurrent operators"


def _own_class(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _bound_forwards(module: nn.Module) -> list[str]:
    """The instance's attributes that hold its class's `forward`, and so would outlive a change of class."""
    return [name for name in _BOUND_FORWARDS if vars(module).get(name) == MethodType(type(module).forward, module)]


def _set_class(module: nn.Module, target: Any) -> None:
    current, bound = type(module), _bound_forwards(module)
    if parametrize.is_parametrized(module):  # its weights are properties of a class made for this one module
        target = type(current.__name__, (target,), dict(vars(current)))
    module.__class__ = target
    vars(module).update(dict.fromkeys(bound, MethodType(target.forward, module)))
    if isinstance(module, nn.RNNBase):
        drop_computed_weights(module)


def _owners(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules around the one of this name."""
    path = name.split(".") if name else []
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def _convert_layer(module: nn.Module, owners: list[nn.Module]) -> str | None:
    """Returns why not, if it leaves the layer alone."""
    if issubclass(type(module), tuple(_STOCK)):
        return None
    own = _own_class(module)
    stock = next(each for each in _FUSED if isinstance(module, each))
    inherits_forward = type(module).forward is stock.forward  # type: ignore[attr-defined]
    if inherits_forward and "forward" in vars(module) and not _bound_forwards(module):
        return "has had its forward replaced, and the replacement would still call torch.nn's"
    for owner in owners if isinstance(module, nn.RNNBase) else ():
        if subclasses.uses_flat_weights(type(owner)):
            return f"is part of {type(owner).__name__}, which uses _flat_weights: only torch.nn's forward reads them"
    if own is stock:
        _set_class(module, _FUSED[stock])
    elif obstacle := subclasses.obstacle(module, own, stock, _FUSED[stock]):
        return obstacle
    else:
        _set_class(module, subclasses.interpose(own, _FUSED[stock]))
    return None


def convert(model: Model) -> Model:
    """Swap every stock LSTM, GRU, RNN and cell in `model` for ours, in place, and return it.

    A subclass that calls `super().forward` stays an instance of its class, and that call becomes ours.
    Warns of each layer that it leaves alone, and if the model has none.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, got {type(model).__name__}. {_TRY_PATCH}")
    layers: dict[str, Any] = {
        name: module for name, module in model.named_modules() if isinstance(module, tuple(_FUSED))
    }
    if not layers:
        message = f"convert found no LSTM, GRU, RNN or cell of torch.nn in {type(model).__name__}. {_TRY_PATCH}"
        warnings.warn(message, stacklevel=2)
    for name, module in layers.items():
        if obstacle := _convert_layer(module, _owners(model, name)):
            message = f"convert left {name or 'the model'} alone: {type(module).__name__} {obstacle}. {_TRY_PATCH}"
            warnings.warn(message, stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Give every layer and cell of ours its stock class, or the one it had before `convert`, and return `model`.

    All or nothing.
    """
    for name, module in model.named_modules():
        if isinstance(module, FusedLayer) and (option := module._own_options()):
            raise ValueError(f"cannot revert {name or 'the model'}: torch.nn has no {option}")
    for name, module in model.named_modules():
        own = _own_class(module)
        if target := _STOCK.get(own) or subclasses.original(own):
            _set_class(module, target)
        elif isinstance(module, tuple(_STOCK)):
            message = f"revert left {name or 'the model'} alone: {own.__name__} is a subclass with its own code"
            warnings.warn(message, stacklevel=2)
    return model
