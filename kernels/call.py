"""One layer's call as the rest of the package sees it, and the buffers that it fills. Works without Triton."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import Sequences
from .spec import CELLS


class Weights(NamedTuple):
    """One direction of one layer."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # the kernels never get one
    peephole: Tensor | None = None


class Call(NamedTuple):
    """x is [steps, batch, features], or [rows, features] if packed, and the states are [directions, batch, hidden].

    For a cell module's single step, x is [batch, features] and the states are [batch, hidden].
    `make_call` works out the fields from `steps` on.
    """

    cell: str
    exact: bool  # float32 without TF32
    trace: bool
    x: Tensor
    h0: Tensor | None
    c0: Tensor | None
    sequences: Sequences
    weights: Sequence[Weights]
    steps: int
    batch: int
    hidden: int
    is_cell_step: bool

    @property
    def has_vectors(self) -> bool:
        return self.weights[0].b_ih is not None or self.weights[0].peephole is not None

    def differentiable(self) -> list[Tensor]:
        return [each for group in ((self.x, self.h0, self.c0), *self.weights) for each in group if each is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        """With `function` applied to each differentiable tensor."""
        x, h0, c0 = map_present(function, (self.x, self.h0, self.c0))
        weights = [Weights(*map_present(function, each)) for each in self.weights]
        return self._replace(x=x, h0=h0, c0=c0, weights=weights)


def make_call(
    cell: str,
    exact: bool,
    trace: bool,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    sequences: Sequences,
    weights: Sequence[Weights],
) -> Call:
    (lengths, offsets, _), shape = sequences, x.shape
    if lengths is not None and offsets is not None:
        steps, batch = offsets.shape[0], lengths.shape[0]
    else:
        steps, batch = shape[0] if len(shape) == 3 else 1, shape[-2]
    hidden = weights[0].w_hh.shape[0] // CELLS[cell].gates
    return Call(
        cell, exact, trace, x, h0, c0, sequences, weights, steps, batch, hidden, len(shape) == 2 and offsets is None
    )


def map_present(function: Callable[[Tensor], Tensor], tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if each is None else function(each) for each in tensors]


class Results(NamedTuple):
    y: Tensor | None
    h_n: Tensor
    c_n: Tensor | None = None
    gates: Tensor | None = None
    cells: Tensor | None = None
    saved_pre: Tensor | None = None
    saved_operand: Tensor | None = None
    saved_others: Tensor | None = None


class Upstream(NamedTuple):
    """The gradients of the differentiable results."""

    y: Tensor | None
    h_n: Tensor | None
    c_n: Tensor | None
    cells: Tensor | None


class Needs(NamedTuple):
    x: bool
    h0: bool
    c0: bool
    weights: bool


class Downstream(NamedTuple):
    """The gradients of a call's tensors."""

    x: Tensor | None
    h0: Tensor | None
    c0: Tensor | None
    vectors: Tensor | None  # b_ih, b_hh and the peepholes of each direction, end to end
    matrices: list[Tensor]  # W_ih and W_hh of each direction


def _output_is_operand(call: Call) -> bool:
    """Whether backward can take each step's h from the neighbouring row of the output, and the first step's from h0."""
    lengths, offsets, reset = call.sequences
    starts_midway = lengths is not None and call.h0 is not None and len(call.weights) == 2
    return offsets is None and reset is None and not starts_midway and not CELLS[call.cell].gradient_reads_h


def allocate_results(call: Call, save: bool) -> Results:
    """Their shapes depend on the call alone, never on the plan, so the compiler can know them."""
    cell, empty, directions = CELLS[call.cell], call.x.new_empty, len(call.weights)
    *rows, _ = call.x.shape
    width, has_c = directions * call.hidden, len(cell.state_names) == 2
    if call.is_cell_step:
        y, h_n = None, empty(call.batch, width)
    else:
        y, h_n = empty(*rows, width), empty(directions, call.batch, call.hidden)
    c_n = torch.empty_like(h_n) if has_c else None
    gates = empty(*rows, cell.gates * width) if call.trace else None
    cells = empty(*rows, width) if call.trace and has_c else None
    if not save:
        return Results(y, h_n, c_n, gates, cells)
    pre = empty(*rows, cell.slots * width, dtype=torch.float16 if cell.saturates and not call.exact else torch.float32)
    operand = None if _output_is_operand(call) else empty(*rows, len(cell.stages) * width)
    others = (
        empty(*rows, len(cell.stages) * (cell.carried - 1) * width, dtype=torch.float32) if cell.carried > 1 else None
    )
    return Results(y, h_n, c_n, gates, cells, pre, operand, others)
