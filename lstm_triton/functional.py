"""The layers and cells without modules.

`weights` is laid out like a module's `all_weights`: a list for each layer and direction, holding
`weight_ih, weight_hh`, then `bias_ih, bias_hh` if there are biases, `weight_hr` if there is a projection,
and `weight_ch` if there are peepholes. The other arguments and the results are those of the modules.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from typing_extensions import Unpack

from . import stack
from .kernels.call import Weights
from .preparation import Options

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn", "rnn_cell"]


class LayerOptions(TypedDict, total=False):
    """All are off by default. Dropout needs `training`."""

    bidirectional: bool
    batch_first: bool
    dropout: float
    training: bool
    lengths: Tensor | None
    reset: Tensor | None
    trace: bool


def lstm_name(peephole: bool) -> str:
    return "lstm_peephole" if peephole else "lstm"


def gru_name(reset_after: bool) -> str:
    return "gru" if reset_after else "gru_reset_before"


def rnn_name(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return f"rnn_{nonlinearity}"


def name_weights(cell: str, weights: Sequence[Sequence[Tensor]], directions: int) -> list[Weights]:
    peephole = cell == "lstm_peephole"
    if not weights or len(weights) % directions or isinstance(weights[0], Tensor):
        raise ValueError("weights must hold a list of tensors for each layer and direction, like all_weights")
    count = len(weights[0]) - peephole
    if count not in ((2, 3, 4, 5) if cell.startswith("lstm") else (2, 4)) or any(
        [len(w) != len(weights[0]) for w in weights]
    ):
        raise ValueError(f"cannot make a layer of each of these numbers of weights: {[len(w) for w in weights]}")
    return [
        Weights(
            w[0],
            w[1],
            w[2] if count >= 4 else None,
            w[3] if count >= 4 else None,
            w[count - 1] if count % 2 else None,
            w[count] if peephole else None,
        )
        for w in weights
    ]


def _run(
    cell: str,
    input: Tensor | PackedSequence,
    weights: Sequence[Sequence[Tensor]],
    hx: Any,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = False,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    trace: bool = False,
) -> tuple[Any, ...]:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability, got {dropout}")
    options = Options(cell, 2 if bidirectional else 1, batch_first, dropout, training)
    return stack.run(options, input, hx, name_weights(cell, weights, options.directions), lengths, reset, trace)


def lstm(
    input: Tensor | PackedSequence,
    weights: Sequence[Sequence[Tensor]],
    hx: tuple[Tensor, Tensor] | None = None,
    *,
    peephole: bool = False,
    **options: Unpack[LayerOptions],
) -> tuple[Any, ...]:
    """`LSTM` as a function. Returns `output, (h_n, c_n)`, and the trace if asked."""
    return _run(lstm_name(peephole), input, weights, hx, **options)


def gru(
    input: Tensor | PackedSequence,
    weights: Sequence[Sequence[Tensor]],
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    **options: Unpack[LayerOptions],
) -> tuple[Any, ...]:
    """`GRU` as a function. Returns `output, h_n`, and the trace if asked."""
    return _run(gru_name(reset_after), input, weights, hx, **options)


def rnn(
    input: Tensor | PackedSequence,
    weights: Sequence[Sequence[Tensor]],
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    **options: Unpack[LayerOptions],
) -> tuple[Any, ...]:
    """`RNN` as a function. Returns `output, h_n`, and the trace if asked."""
    return _run(rnn_name(nonlinearity), input, weights, hx, **options)


def _run_cell(cell: str, input: Tensor, weights: Sequence[Tensor], hx: Any) -> Any:
    if len(weights) not in (2, 4):
        raise ValueError(f"a cell's weights are weight_ih, weight_hh and both biases or neither, got {len(weights)}")
    return stack.run_cell(cell, input, hx, Weights(*weights))


def lstm_cell(input: Tensor, weights: Sequence[Tensor], hx: tuple[Tensor, Tensor] | None = None) -> Any:
    """`LSTMCell` as a function. Returns `(h, c)`."""
    return _run_cell("lstm", input, weights, hx)


def gru_cell(input: Tensor, weights: Sequence[Tensor], hx: Tensor | None = None) -> Any:
    """`GRUCell` as a function. Returns h."""
    return _run_cell("gru", input, weights, hx)


def rnn_cell(input: Tensor, weights: Sequence[Tensor], hx: Tensor | None = None, *, nonlinearity: str = "tanh") -> Any:
    """`RNNCell` as a function. Returns h."""
    return _run_cell(rnn_name(nonlinearity), input, weights, hx)
