"""`torch.nn`'s cells, with both matmuls and the update in one launch."""

from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import functional, stack
from .dispatch import leaves_to_torch
from .kernels.call import Weights
from .modules import read_parameters, record_call


def _stock(forward: Any) -> Any:
    """A copy of torch.nn's method for TorchScript to compile. It goes by a function's name, so that must differ."""
    return FunctionType(forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__)


class FusedCell(nn.RNNCellBase):
    """What `LSTMCell`, `GRUCell` and `RNNCell` share."""

    _stock_forward: ClassVar[Any]

    def _cell(self) -> str:
        raise NotImplementedError

    def _weights(self) -> Weights:
        return Weights(*read_parameters(self, ("weight_ih", "weight_hh", "bias_ih", "bias_hh")))

    def _run(self, input: Tensor, hx: Any) -> Any:
        if leaves_to_torch(input, 2):
            return self._stock_forward(input, hx)
        if isinstance(input, Proxy):
            return record_call(self, input, hx)
        return stack.run_cell(self._cell(), input, hx, self._weights())


class LSTMCell(FusedCell, nn.LSTMCell):
    """`torch.nn.LSTMCell` on a fused kernel."""

    _stock_forward = _stock(nn.LSTMCell.forward)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self._stock_forward(input, hx) if torch.jit.is_scripting() else self._run(input, hx)

    def _cell(self) -> str:
        return "lstm"


class GRUCell(FusedCell, nn.GRUCell):
    """`torch.nn.GRUCell` on a fused kernel."""

    _stock_forward = _stock(nn.GRUCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._stock_forward(input, hx) if torch.jit.is_scripting() else self._run(input, hx)

    def _cell(self) -> str:
        return "gru"


class RNNCell(FusedCell, nn.RNNCell):
    """`torch.nn.RNNCell` on a fused kernel."""

    _stock_forward = _stock(nn.RNNCell.forward)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._stock_forward(input, hx) if torch.jit.is_scripting() else self._run(input, hx)

    def _cell(self) -> str:
        return functional.rnn_name(self.nonlinearity)
