"""The layers' forward pass in TorchScript, on PyTorch's own operators, so that a saved script needs only PyTorch.

TorchScript cannot compile an inherited overloaded method, and `__prepare_scriptable__` cannot hand it a stock
module either: that would replace the layer in the user's own model too.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


class Scriptable(nn.RNNBase):
    __overloads__ = {"forward": ["forward_padded", "forward_packed"]}  # noqa: RUF012

    def _run_script(self, x: Tensor, batch_sizes: Tensor | None, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if len(state) == 0:
            batch = x.size(1) if batch_sizes is None else int(batch_sizes[0])
            count = self.num_layers * (2 if self.bidirectional else 1)
            widths = [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]
            state = [x.new_zeros(count, batch, width) for width in widths]
        weights: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        options = (weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if self.mode == "LSTM":
            if batch_sizes is None:
                y, h, c = torch.lstm(x, state, *options, False)
            else:
                y, h, c = torch.lstm(x, batch_sizes, state, *options)
            return y, [h, c]
        h = state[0]
        if self.mode == "GRU":
            y, h = torch.gru(x, h, *options, False) if batch_sizes is None else torch.gru(x, batch_sizes, h, *options)
        elif batch_sizes is None:
            tanh = self.mode == "RNN_TANH"
            y, h = torch.rnn_tanh(x, h, *options, False) if tanh else torch.rnn_relu(x, h, *options, False)
        elif self.mode == "RNN_TANH":
            y, h = torch.rnn_tanh(x, batch_sizes, h, *options)
        else:
            y, h = torch.rnn_relu(x, batch_sizes, h, *options)
        return y, [h]

    def _script_padded(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if x.dim() == 2:
            self.check_input(x.unsqueeze(1), None)
            y, state = self._run_script(x.unsqueeze(1), None, [each.unsqueeze(1) for each in state])
            return y.squeeze(1), [each.squeeze(1) for each in state]
        self.check_input(x, None)
        y, state = self._run_script(x.transpose(0, 1) if self.batch_first else x, None, state)
        return y.transpose(0, 1) if self.batch_first else y, state

    def _script_packed(self, x: PackedSequence, state: list[Tensor]) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, order, back = x
        self.check_input(data, batch_sizes)
        y, state = self._run_script(data, batch_sizes, _reordered(state, order))
        return PackedSequence(y, batch_sizes, order, back), _reordered(state, back)


def _reordered(state: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return state if order is None else [each.index_select(1, order) for each in state]


class ScriptableWithOneState(Scriptable):
    @torch.jit.export
    def forward_padded(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, state = self._script_padded(input, [] if hx is None else [hx])
        return y, state[0]

    @torch.jit.export
    def forward_packed(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]:
        y, state = self._script_packed(input, [] if hx is None else [hx])
        return y, state[0]


class ScriptableWithTwoStates(Scriptable):
    @torch.jit.export
    def forward_padded(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, state = self._script_padded(input, [] if hx is None else [hx[0], hx[1]])
        return y, (state[0], state[1])

    @torch.jit.export
    def forward_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        y, state = self._script_packed(input, [] if hx is None else [hx[0], hx[1]])
        return y, (state[0], state[1])
