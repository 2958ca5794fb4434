"""The layers and cells without modules.

`weights` is laid out like a module's `all_weights`: a list for each layer and direction, holding
`weight_ih, weight_hh`, then `bias_ih, bias_hh` if there are biases, `weight_hr` if there is a projection,
and `weight_ch` if there are peepholes. The other arguments and the results are those of the modules.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, TypeVar, overload

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from typing_extensions import Unpack

from .definitions.cell import Cell
from .definitions.gru import GRU, gru_cell_for
from .definitions.lstm import LSTM, lstm_cell_for
from .definitions.rnn import rnn_cell_for
from .runtime import entry
from .runtime.signatures import make_options

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn", "rnn_cell"]

Input = TypeVar("Input", Tensor, PackedSequence)
AllWeights = Sequence[Sequence[Tensor]]
Lengths = Tensor | Sequence[int]
Pair = tuple[Tensor, Tensor]
Traced = dict[str, Tensor]


class LayerOptions(TypedDict, total=False):
    """All are off by default. Dropout needs `training`."""

    bidirectional: bool
    batch_first: bool
    dropout: float
    training: bool
    lengths: Lengths | None
    reset: Tensor | None


def _run(
    cell: Cell,
    input: Tensor | PackedSequence,
    weights: AllWeights,
    hx: Any,
    trace: bool,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = False,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
) -> Any:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability, got {dropout}")
    directions = 2 if bidirectional else 1
    if not weights or len(weights) % directions or isinstance(weights[0], Tensor):
        raise ValueError("weights must hold a list of tensors for each layer and direction, like all_weights")
    counts = [len(each) for each in weights]
    allowed = (2, 3, 4, 5) if cell.can_project else (2, 4)
    if counts[0] - (cell.peepholes > 0) not in allowed or min(counts) != max(counts):
        raise ValueError(f"cannot make a layer of each of these numbers of weights: {counts}")
    options, flat = (
        make_options(cell, directions, counts[0], batch_first, False),
        [each for group in weights for each in group],
    )
    return entry.run(options, input, hx, flat, training, dropout, lengths, reset, trace)


@overload
def lstm(
    input: Input,
    weights: AllWeights,
    hx: Pair | None = None,
    *,
    peephole: bool = False,
    trace: Literal[False] = False,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Pair]: ...
@overload
def lstm(
    input: Input,
    weights: AllWeights,
    hx: Pair | None = None,
    *,
    peephole: bool = False,
    trace: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Input, Pair, Traced]: ...
@overload
def lstm(
    input: Input,
    weights: AllWeights,
    hx: Pair | None = None,
    *,
    peephole: bool = False,
    trace: bool,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Pair] | tuple[Input, Pair, Traced]: ...
def lstm(
    input: Input,
    weights: AllWeights,
    hx: Pair | None = None,
    *,
    peephole: bool = False,
    trace: bool = False,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Pair] | tuple[Input, Pair, Traced]:
    """`LSTM` as a function. Returns `output, (h_n, c_n)`, and the trace if asked."""
    return _run(lstm_cell_for(peephole), input, weights, hx, trace, **options)


@overload
def gru(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    trace: Literal[False] = False,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor]: ...
@overload
def gru(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    trace: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor, Traced]: ...
@overload
def gru(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    trace: bool,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor] | tuple[Input, Tensor, Traced]: ...
def gru(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    reset_after: bool = True,
    trace: bool = False,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor] | tuple[Input, Tensor, Traced]:
    """`GRU` as a function. Returns `output, h_n`, and the trace if asked."""
    return _run(gru_cell_for(reset_after), input, weights, hx, trace, **options)


@overload
def rnn(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    trace: Literal[False] = False,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor]: ...
@overload
def rnn(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    trace: Literal[True],
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor, Traced]: ...
@overload
def rnn(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    trace: bool,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor] | tuple[Input, Tensor, Traced]: ...
def rnn(
    input: Input,
    weights: AllWeights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    trace: bool = False,
    **options: Unpack[LayerOptions],
) -> tuple[Input, Tensor] | tuple[Input, Tensor, Traced]:
    """`RNN` as a function. Returns `output, h_n`, and the trace if asked."""
    return _run(rnn_cell_for(nonlinearity), input, weights, hx, trace, **options)


def _run_cell(cell: Cell, input: Tensor, weights: Sequence[Tensor], hx: Any) -> Any:
    if len(weights) not in (2, 4):
        raise ValueError(f"a cell's weights are weight_ih, weight_hh and both biases or neither, got {len(weights)}")
    return entry.run(make_options(cell, 1, len(weights), False, True), input, hx, weights)


def lstm_cell(input: Tensor, weights: Sequence[Tensor], hx: Pair | None = None) -> Pair:
    """`LSTMCell` as a function. Returns `(h, c)`."""
    return _run_cell(LSTM, input, weights, hx)


def gru_cell(input: Tensor, weights: Sequence[Tensor], hx: Tensor | None = None) -> Tensor:
    """`GRUCell` as a function. Returns h."""
    return _run_cell(GRU, input, weights, hx)


def rnn_cell(
    input: Tensor, weights: Sequence[Tensor], hx: Tensor | None = None, *, nonlinearity: str = "tanh"
) -> Tensor:
    """`RNNCell` as a function. Returns h."""
    return _run_cell(rnn_cell_for(nonlinearity), input, weights, hx)
