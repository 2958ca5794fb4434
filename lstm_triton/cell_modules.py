"""`torch.nn`'s cells, with both matmuls and the update in one launch."""

from typing import Any

from torch import Tensor, nn

from . import functional, stack
from .kernels.call import Weights


class FusedCell(nn.RNNCellBase):
    """What `LSTMCell`, `GRUCell` and `RNNCell` share."""

    def _cell(self) -> str:
        raise NotImplementedError

    def _weights(self) -> Weights:
        return Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return stack.run_cell(self._cell(), input, hx, self._weights())


class LSTMCell(FusedCell, nn.LSTMCell):
    """`torch.nn.LSTMCell` on a fused kernel."""

    def _cell(self) -> str:
        return "lstm"


class GRUCell(FusedCell, nn.GRUCell):
    """`torch.nn.GRUCell` on a fused kernel."""

    def _cell(self) -> str:
        return "gru"


class RNNCell(FusedCell, nn.RNNCell):
    """`torch.nn.RNNCell` on a fused kernel."""

    def _cell(self) -> str:
        return functional.rnn_name(self.nonlinearity)
