"""`torch.nn`'s cells, with both matmuls and the update in one launch."""

from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .definitions.cell import Cell
from .definitions.gru import GRU
from .definitions.lstm import LSTM
from .definitions.rnn import rnn_cell_for
from .modules import record_call
from .runtime import entry
from .runtime.signatures import Options, make_options
from .torch_internals import read_parameters

_NAMES = (("weight_ih", "weight_hh", "bias_ih", "bias_hh"),)


def _stock(forward: Any) -> Any:
    """A copy of torch.nn's method for TorchScript to compile. It goes by a function's name, so that must differ."""
    return FunctionType(forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__)


def cell_weights(w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None) -> list[Tensor]:
    """With both biases or neither: torch.nn's cells do without either one."""
    if b_ih is not None and b_hh is not None:
        return [w_ih, w_hh, b_ih, b_hh]
    if b_ih is None and b_hh is None:
        return [w_ih, w_hh]
    return [w_ih, w_hh, *[w_hh.new_zeros(w_hh.shape[0]) if each is None else each for each in (b_ih, b_hh)]]


class FusedCell(nn.RNNCellBase):
    """What `LSTMCell`, `GRUCell` and `RNNCell` share."""

    _stock_forward: ClassVar[Any]

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _options_and_weights(self) -> tuple[Options, list[Tensor]]:
        weights = cell_weights(*read_parameters(self, _NAMES))
        return make_options(self._cell(), 1, len(weights), False, True), weights

    def _run(self, input: Tensor, hx: Any) -> Any:
        if isinstance(input, Proxy):
            return record_call(self, input, hx)
        options, weights = self._options_and_weights()
        return entry.run(options, input, hx, weights)


class LSTMCell(FusedCell, nn.LSTMCell):
    """`torch.nn.LSTMCell` on a fused kernel."""

    _stock_forward = _stock(nn.LSTMCell.forward)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self._stock_forward(input, hx) if torch.jit.is_scripting() else self._run(input, hx)

    def _cell(self) -> Cell:
        return LSTM


class GRUCell(FusedCell, nn.GRUCell):
    """`torch.nn.GRUCell` on a fused kernel."""

    _stock_forward = _stock(nn.GRUCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._stock_forward(input, hx) if torch.jit.is_scripting() else self._run(input, hx)

    def _cell(self) -> Cell:
        return GRU


class RNNCell(FusedCell, nn.RNNCell):
    """`torch.nn.RNNCell` on a fused kernel."""

    _stock_forward = _stock(nn.RNNCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._stock_forward(input, hx) if torch.jit.is_scripting() else self._run(input, hx)

    def _cell(self) -> Cell:
        return rnn_cell_for(self.nonlinearity)
