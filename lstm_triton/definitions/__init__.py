"""The built-in cells. Each is one `Cell` value, and nothing outside this package knows one from another."""

from .cell import Cell
from .gru import GRU, TEXTBOOK_GRU
from .lstm import LSTM, PEEPHOLE_LSTM
from .masked import with_mask
from .rnn import RELU_RNN, TANH_RNN

_PLAIN = (LSTM, PEEPHOLE_LSTM, GRU, TEXTBOOK_GRU, TANH_RNN, RELU_RNN)
MASKED: dict[str, Cell] = {cell.name: with_mask(cell) for cell in _PLAIN}  # by the plain cell's name
CELLS: dict[str, Cell] = {cell.name: cell for cell in (*_PLAIN, *MASKED.values())}
