"""Fused LSTM, GRU and RNN layers that replace `torch.nn`'s."""

from . import cells, functional
from .cell_modules import GRUCell, LSTMCell, RNNCell
from .convert import convert, revert
from .explanation import explain
from .loading import load_fused_linear
from .modules import GRU, LSTM, RNN
from .patching import patch, unpatch
from .recurrent import Recurrent
from .runtime import flops, stored_operators  # noqa: F401  (each registers something with PyTorch)
from .runtime.settings import use_backend
from .tuning import tune, untune

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "cells",
    "convert",
    "explain",
    "functional",
    "load_fused_linear",
    "patch",
    "revert",
    "tune",
    "unpatch",
    "untune",
    "use_backend",
]
