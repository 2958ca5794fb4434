"""Swapping stock recurrent modules for ours and back.

Only each module's class changes, so parameters, hooks, buffers and every outside reference to it stay as they are.
"""

import warnings
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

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


def _own_class(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _set_class(module: nn.Module, target: type) -> None:
    current = type(module)
    if parametrize.is_parametrized(module):  # its weights are properties of a class made for this one module
        target = type(current.__name__, (target,), dict(vars(current)))
    module.__class__ = target
    if isinstance(module, nn.RNNBase):
        drop_computed_weights(module)


def _swap(model: nn.Module, classes: dict[type, type], done: tuple[type, ...], verb: str) -> None:
    for name, module in model.named_modules():
        if _own_class(module) in classes:
            _set_class(module, classes[_own_class(module)])
        elif isinstance(module, tuple(classes)) and not isinstance(module, done):
            message = (
                f"{verb} left {name or 'the model'} alone: {type(module).__name__} is a subclass with its own code"
            )
            warnings.warn(message, stacklevel=3)


def convert(model: Model) -> Model:
    """Swap every stock LSTM, GRU, RNN and cell in `model`, in place, and return it. Warns of subclasses it skips."""
    _swap(model, _FUSED, tuple(_STOCK), "convert")
    return model


def revert(model: Model) -> Model:
    """Swap every layer and cell of ours for the stock one, in place, and return `model`. All or nothing."""
    for name, module in model.named_modules():
        if isinstance(module, FusedLayer) and (option := module._own_options()):
            raise ValueError(f"cannot revert {name or 'the model'}: torch.nn has no {option}")
    _swap(model, _STOCK, (), "revert")
    return model
