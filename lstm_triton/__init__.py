"""Fused LSTM, GRU and RNN layers that replace `torch.nn`'s."""

from . import functional
from .cell_modules import GRUCell, LSTMCell, RNNCell
from .convert import convert, revert
from .dispatch import use_backend
from .explanation import explain
from .loading import load_fused_linear
from .modules import GRU, LSTM, RNN

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "convert",
    "explain",
    "functional",
    "load_fused_linear",
    "revert",
    "use_backend",
]
