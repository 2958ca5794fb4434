"""`torch.nn`'s recurrent layers, with the forward pass replaced. Parameters and their initialisation are inherited."""

import math
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence
from typing_extensions import Self

from .backend.torchscript import ScriptableWithOneState, ScriptableWithTwoStates
from .definitions.cell import Cell
from .definitions.gru import gru_cell_for
from .definitions.lstm import lstm_cell_for
from .definitions.rnn import rnn_cell_for
from .functional import Input, Lengths, Pair, Traced
from .runtime import entry, masks
from .runtime.signatures import Options, make_options
from .torch_internals import drop_computed_weights, flatten_replaced_weights, read_parameters, weight_names

State = TypeVar("State")
Device = torch.device | str | int | None


def record_call(module: nn.Module, input: Proxy, hx: Any, **extras: Any) -> Proxy:
    """torch.fx keeps only `torch.nn`'s own modules whole. This keeps ours whole too."""
    if type(module).forward.__module__.partition(".")[0] != __package__:  # the graph would run that code twice
        raise torch.fx.proxy.TraceError(f"torch.fx cannot trace into {type(module).__name__}: make it a leaf module")
    given = {name: value for name, value in extras.items() if value is not None and value is not False}
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(module), (input, hx), given)  # type: ignore[attr-defined]


def _given(device: Device, dtype: torch.dtype | None) -> dict[str, Any]:
    """`torch.nn` also takes them by position, after an unused `proj_size`."""
    return {name: value for name, value in (("device", device), ("dtype", dtype)) if value is not None}


class FusedLayer(nn.RNNBase, Generic[State]):
    """What `LSTM`, `GRU` and `RNN` share.

    In training, `recurrent_dropout` drops units of h where it enters W_hh, with one mask for each sequence, layer and
    direction.
    """

    recurrent_dropout = 0.0  # for a converted layer, whose constructor was torch.nn's

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _set_recurrent_dropout(self, rate: float) -> None:
        if masks.checked_rate(rate):
            self.recurrent_dropout = float(rate)

    def _mask_rate(self) -> float:
        return self.recurrent_dropout if self.training else 0.0

    def _own_options(self) -> str:
        """Those that `torch.nn` lacks."""
        dropout = f"recurrent_dropout={self.recurrent_dropout}" if self.recurrent_dropout else ""
        return ", ".join(filter(None, (self._cell().option, dropout)))

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), self._own_options())))

    def __prepare_scriptable__(self) -> Self:
        if option := self._own_options():
            raise NotImplementedError(f"TorchScript has no layer with {option}: use torch.jit.trace or torch.export")
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        drop_computed_weights(self)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if not parametrize.is_parametrized(self):  # whose originals are loaded after this
            flatten_replaced_weights(self)  # by `assign=True`

    def _options_and_weights(self) -> tuple[Options, list[Tensor]]:
        names = weight_names(self)
        options = make_options(self._cell(), 2 if self.bidirectional else 1, len(names[0]), self.batch_first, False)
        return options, read_parameters(self, names)

    @overload
    def forward(
        self,
        input: Input,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        trace: Literal[False] = False,
    ) -> tuple[Input, State]: ...
    @overload
    def forward(
        self,
        input: Input,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        trace: Literal[True],
    ) -> tuple[Input, State, Traced]: ...
    @overload
    def forward(
        self,
        input: Input,
        hx: State | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        trace: bool,
    ) -> tuple[Input, State] | tuple[Input, State, Traced]: ...
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        trace: bool = False,
    ) -> Any:
        """As in `torch.nn`, and:

        lengths: integers, [batch], as a tensor or a list. Each sequence ends there, as if it had been packed.
        reset: bools, or 0 and 1, for each step and sample of the input. Zeroes every layer's state before that step.
        trace: also return a dict of every step's gates and states.
        """
        if isinstance(input, Proxy):
            return record_call(self, input, hx, lengths=lengths, reset=reset, trace=trace)
        options, weights = self._options_and_weights()
        return entry.run(
            options, input, hx, weights, self.training, self.dropout, lengths, reset, trace, self._mask_rate()
        )


class LSTM(FusedLayer[Pair], ScriptableWithTwoStates, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels. Returns `output, (h_n, c_n)`.

    With `peephole=True`, each layer and direction also has `weight_ch_l{k}`, [3 * hidden_size]:
    the diagonal weights from the old cell state to i and f, and from the new one to o.
    """

    peephole = False  # for a converted layer, whose constructor was torch.nn's

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = False,
        recurrent_dropout: float = 0.0,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        super().__init__(*sizes, bias, batch_first, dropout, bidirectional, proj_size, device=device, dtype=dtype)
        self._set_recurrent_dropout(recurrent_dropout)
        if not peephole:
            return
        self.peephole, bound = True, 1 / math.sqrt(hidden_size)
        for names in weight_names(self):
            names.append(names[0].replace("weight_ih", "weight_ch"))
            weight = getattr(self, names[0]).new_empty(self._cell().peepholes * hidden_size).uniform_(-bound, bound)
            self.register_parameter(names[-1], nn.Parameter(weight))

    def _cell(self) -> Cell:
        return lstm_cell_for(self.peephole)


class GRU(FusedLayer[Tensor], ScriptableWithOneState, nn.GRU):
    """`torch.nn.GRU` on fused kernels. Returns `output, h_n`.

    `reset_after=False` is the textbook form, n = tanh(W_in x + b_in + W_hn (r * h) + b_hn).
    The two forms' weights have the same names and shapes, and are not interchangeable.
    """

    reset_after = True  # for a converted layer, whose constructor was torch.nn's

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *more: Any,
        device: Device = None,
        dtype: torch.dtype | None = None,
        reset_after: bool = True,
        recurrent_dropout: float = 0.0,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        super().__init__(*sizes, bias, batch_first, dropout, bidirectional, *more, **_given(device, dtype))
        self._set_recurrent_dropout(recurrent_dropout)
        if not reset_after:
            self.reset_after = False

    def _cell(self) -> Cell:
        return gru_cell_for(self.reset_after)


class RNN(FusedLayer[Tensor], ScriptableWithOneState, nn.RNN):
    """`torch.nn.RNN` on fused kernels. Returns `output, h_n`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *more: Any,
        device: Device = None,
        dtype: torch.dtype | None = None,
        recurrent_dropout: float = 0.0,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        super().__init__(
            *sizes, nonlinearity, bias, batch_first, dropout, bidirectional, *more, **_given(device, dtype)
        )
        self._set_recurrent_dropout(recurrent_dropout)

    def _cell(self) -> Cell:
        return rnn_cell_for("tanh" if self.mode == "RNN_TANH" else "relu")  # `mode` is what torch.nn goes by
