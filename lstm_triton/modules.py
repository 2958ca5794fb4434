"""`torch.nn`'s recurrent layers, with the forward pass replaced. Constructors and parameters are inherited."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from . import functional, stack
from .dispatch import leaves_to_torch
from .kernels.call import Weights
from .preparation import Options
from .scripting import ScriptableWithOneState, ScriptableWithTwoStates

_OWN_OPTIONS = {"lstm_peephole": "peephole=True", "gru_reset_before": "reset_after=False"}


def read_parameters(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """By name on every call: any copy goes stale under parametrizations, pruning and weight drop."""
    own = module._parameters  # ten times faster than getattr
    return [own[name] if name in own else getattr(module, name) for name in names]


def record_call(module: nn.Module, input: Proxy, hx: Any, **extras: Any) -> Proxy:
    """torch.fx keeps only `torch.nn`'s own modules whole. This keeps ours whole too."""
    given = {name: value for name, value in extras.items() if value is not None and value is not False}
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(module), (input, hx), given)  # type: ignore[attr-defined]


class FusedLayer(nn.RNNBase):
    """What `LSTM`, `GRU` and `RNN` share."""

    def _cell(self) -> str:
        raise NotImplementedError

    def _own_option(self) -> str:
        """The option in use that `torch.nn` lacks, if any."""
        return _OWN_OPTIONS.get(self._cell(), "")

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), self._own_option())))

    def __prepare_scriptable__(self) -> "FusedLayer":
        if option := self._own_option():
            raise NotImplementedError(f"TorchScript has no layer with {option}: use torch.jit.trace or torch.export")
        return self

    def _unpack(self) -> tuple[Options, list[Weights]]:
        options = Options(self._cell(), 2 if self.bidirectional else 1, self.batch_first, self.dropout, self.training)
        weights = [read_parameters(self, names) for names in self._all_weights]
        return options, functional.name_weights(options.cell, weights, options.directions)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Tensor | None = None,
        reset: Tensor | None = None,
        trace: bool = False,
    ) -> Any:
        """As in `torch.nn`, and:

        lengths: integers, [batch]. Each sequence ends there, as if it had been packed.
        reset: bools, shaped like the input less its features. Zeroes every layer's state before that step.
        trace: also return a dict of every step's gates and states.
        """
        if lengths is reset is None and not trace and leaves_to_torch(input, 3) and not self._own_option():
            return super().forward(input, hx)
        if isinstance(input, Proxy):
            return record_call(self, input, hx, lengths=lengths, reset=reset, trace=trace)
        options, weights = self._unpack()
        return stack.run(options, input, hx, weights, lengths, reset, trace)


class LSTM(FusedLayer, ScriptableWithTwoStates, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels.

    With `peephole=True`, each layer and direction also has `weight_ch_l{k}`, [3 * hidden_size]:
    the diagonal weights from the old cell state to i and f, and from the new one to o.
    """

    peephole = False

    def __init__(self, *args: Any, peephole: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not peephole:
            return
        self.peephole, bound = True, 1 / math.sqrt(self.hidden_size)
        for names in self._all_weights:
            names.append(names[0].replace("weight_ih", "weight_ch"))
            weight = getattr(self, names[0]).new_empty(3 * self.hidden_size).uniform_(-bound, bound)
            self.register_parameter(names[-1], nn.Parameter(weight))

    def _cell(self) -> str:
        return functional.lstm_name(self.peephole)


class GRU(FusedLayer, ScriptableWithOneState, nn.GRU):
    """`torch.nn.GRU` on fused kernels.

    `reset_after=False` is the textbook form, n = tanh(W_in x + b_in + W_hn (r * h) + b_hn).
    The two forms' weights have the same names and shapes, and are not interchangeable.
    """

    reset_after = True

    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not reset_after:
            self.reset_after = False

    def _cell(self) -> str:
        return functional.gru_name(self.reset_after)


class RNN(FusedLayer, ScriptableWithOneState, nn.RNN):
    """`torch.nn.RNN` on fused kernels."""

    def _cell(self) -> str:
        return self.mode.lower()
