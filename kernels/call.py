"""One layer's call as the rest of the package sees it, and the buffers that it fills. Works without Triton."""

from collections.abc import Callable, Iterable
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
    """

    cell: str
    exact: bool  # float32 without TF32
    trace: bool
    x: Tensor
    h0: Tensor | None
    c0: Tensor | None
    sequences: Sequences
    weights: list[Weights]

    @property
    def is_cell_step(self) -> bool:
        return self.sequences.offsets is None and self.x.dim() == 2

    @property
    def hidden(self) -> int:
        return self.weights[0].w_hh.shape[0] // CELLS[self.cell].gates

    @property
    def has_vectors(self) -> bool:
        return self.weights[0].b_ih is not None or self.weights[0].peephole is not None

    def sizes(self) -> tuple[int, int]:
        """Steps and batch."""
        lengths, offsets, _ = self.sequences
        if lengths is not None and offsets is not None:
            return offsets.shape[0], lengths.shape[0]
        shape = self.x.shape
        return (shape[0], shape[1]) if len(shape) == 3 else (1, shape[0])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        """With `function` applied to each differentiable tensor."""

        def apply(tensors: Iterable[Tensor | None]) -> list[Any]:
            return [None if each is None else function(each) for each in tensors]

        x, h0, c0 = apply((self.x, self.h0, self.c0))
        return Call(*self[:3], x, h0, c0, self.sequences, [Weights(*apply(each)) for each in self.weights])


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


def allocate_results(call: Call, save: bool) -> Results:
    """Their shapes depend on the call alone, never on the plan, so the compiler can know them."""
    cell, x = CELLS[call.cell], call.x
    directions, hidden = len(call.weights), call.hidden
    rows, batch, has_c = x.shape[:-1], call.sizes()[1], len(cell.state_names) == 2

    def by_row(count: int, dtype: torch.dtype | None = None) -> Tensor:
        return x.new_empty((*rows, directions * count * hidden), dtype=dtype)

    state = (batch, hidden) if call.is_cell_step else (directions, batch, hidden)
    y = None if call.is_cell_step else by_row(1)
    h_n, c_n = x.new_empty(state), x.new_empty(state) if has_c else None
    gates, cells = by_row(cell.gates) if call.trace else None, by_row(1) if call.trace and has_c else None
    if not save:
        return Results(y, h_n, c_n, gates, cells)
    pre = by_row(cell.slots, torch.float16 if cell.saturates and not call.exact else torch.float32)
    follows_output = not cell.gradient_reads_h and call.sequences.lengths is None and call.sequences.reset is None
    operand = None if follows_output else by_row(len(cell.stages))
    others = by_row(len(cell.stages) * (cell.carried - 1), torch.float32) if cell.carried > 1 else None
    return Results(y, h_n, c_n, gates, cells, pre, operand, others)
