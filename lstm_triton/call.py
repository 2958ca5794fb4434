"""What goes into a backend, and what comes out. A row is one sample at one time step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .definitions.cell import Cell, Weights


class Signature(NamedTuple):
    """The facts that decide how a call runs. It holds no tensor, and neither the length nor the batch size."""

    backend: str  # what `use_backend` asks for
    cell: Cell
    layers: int
    directions: int
    features: int
    hidden: int
    width: int  # of the first state and of a direction's output: `hidden`, unless there is a projection
    bias: bool
    projected: bool

    device: torch.device
    dtype: torch.dtype  # of the matmuls and the output. Only under autocast do the next three differ from it
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    state_dtype: torch.dtype
    exact: bool  # float32 without TF32

    is_cell: bool  # a cell module's step: x is [batch, features], a state is [batch, width], and there is no output
    batch_first: bool
    stateful: bool  # there are initial states
    packed: bool  # x is [rows, features]
    ragged: bool  # packed, or with lengths
    reset: bool
    trace: bool
    differentiable: bool

    one_step: bool
    very_long: bool  # more steps than cuDNN takes
    folded: bool = False  # a projection that is better multiplied into W_hh once than applied at every step
    vetted: bool = False  # none of the call's tensors is lazy

    @property
    def weight_names(self) -> tuple[str, ...]:
        """The fields of `Weights` that each direction has."""
        present = (True, True, self.bias, self.bias, self.projected, self.cell.peepholes > 0)
        return tuple([name for name, there in zip(Weights._fields, present, strict=True) if there])

    @property
    def state_widths(self) -> tuple[int, ...]:
        return (self.width,) + (self.hidden,) * (self.cell.states - 1)

    def weight_shapes(self) -> list[tuple[int, ...]]:
        """For each layer and direction in turn."""
        rows, shapes = self.cell.gates * self.hidden, []
        for index in range(self.layers):
            matrices = (rows, self.of_layer(index).features), (rows, self.width)
            every = Weights(
                *matrices, (rows,), (rows,), (self.width, self.hidden), (self.cell.peepholes * self.hidden,)
            )
            shapes += [getattr(every, name) for name in self.weight_names] * self.directions
        return shapes

    def state_shapes(self, batch: int) -> list[tuple[int, ...]]:
        lead = (batch,) if self.is_cell else (self.layers * self.directions, batch)
        return [(*lead, width) for width in self.state_widths]

    def group_weights(self, weights: Sequence[Any]) -> list[Weights]:
        """For each layer and direction."""
        names = self.weight_names
        groups = [weights[start : start + len(names)] for start in range(0, len(weights), len(names))]
        return [Weights(**dict(zip(names, group, strict=True))) for group in groups]

    def of_layer(self, index: int) -> "Signature":
        """One layer of the stack, on time-major input."""
        layer = self._replace(layers=1, batch_first=False)
        return layer._replace(features=self.directions * self.width, input_dtype=self.dtype) if index else layer


class Sequences(NamedTuple):
    """On the input's device. In a launch, the fields are addresses."""

    lengths: Any = None  # int64 [batch]
    offsets: Any = None  # int64 [steps]: each step's first row, for packed input
    order: Any = None  # int64 [batch]: where each packed sequence's states are, if it was sorted
    reset: Any = None  # bool [steps, batch]


FULL = Sequences()


class Call(NamedTuple):
    signature: Signature
    x: Tensor  # [steps, batch, features], unless the signature says otherwise
    states: Sequence[Tensor]  # each [layers * directions, batch, its width]; empty for zeros
    weights: Sequence[Tensor]  # `signature.weight_names`, for each layer and direction in turn
    sequences: Sequences
    steps: int
    batch: int
    training: bool = False
    dropout: float = 0.0  # between layers; zero unless training
    packing: PackedSequence | None = None  # as the user gave it, for PyTorch's own operator

    @property
    def dropout_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def named_weights(self) -> list[Weights]:
        return self.signature.group_weights(self.weights)

    def states_or_zeros(self) -> Sequence[Tensor]:
        s = self.signature
        return self.states or [self.x.new_zeros(shape, dtype=s.state_dtype) for shape in s.state_shapes(self.batch)]


class Trace(NamedTuple):
    """Every step of one layer. Each is time-major, and its last axis is [directions, gates or states, width]."""

    gates: Tensor
    y: Tensor
    other_states: Tensor | None  # those after the first


class Result(NamedTuple):
    y: Tensor | None  # laid out like x; None for a cell
    states: Sequence[Tensor]
    traces: Sequence[Trace] = ()  # for each layer, if asked for


class Upstream(NamedTuple):
    """The gradients of a result. None stands for zeros."""

    y: Tensor | None
    states: Sequence[Tensor | None]
    other_states: Tensor | None  # of a single layer's trace


class Needs(NamedTuple):
    """Which of a call's gradients are wanted."""

    x: bool
    states: bool
    weights: bool


class Downstream(NamedTuple):
    """The gradients of a call's tensors, with None, or no weights, where they are not wanted."""

    x: Tensor | None
    states: Sequence[Tensor | None]
    weights: Sequence[Tensor | None]


class KernelError(RuntimeError):
    """A kernel could not be compiled, loaded or launched. PyTorch can still run the call."""
