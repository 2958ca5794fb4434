"""The built-in cells. Each is one `Cell` value, and nothing outside this package knows one from another."""

from .cell import Cell
from .gru import GRU, TEXTBOOK_GRU
from .lstm import LSTM, PEEPHOLE_LSTM
from .rnn import RELU_RNN, TANH_RNN

CELLS: dict[str, Cell] = {cell.name: cell for cell in (LSTM, PEEPHOLE_LSTM, GRU, TEXTBOOK_GRU, TANH_RNN, RELU_RNN)}
