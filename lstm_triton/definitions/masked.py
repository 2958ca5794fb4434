"""A cell with recurrent dropout: a mask on h where it enters W_hh.

A time loop multiplies its first state, so the states are (h * mask, the cell's others, h, mask). With a projection, the
first is the projected h, and its mask is the first units of the last.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from .cell import Cell, State, Weights


def _equations(cell: Cell, x: Tensor, state: State, w: Weights) -> tuple[State, State]:
    (first, *others, h), mask = state[:-1], state[-1].detach()
    if w.w_hr is not None:
        (h, *others), gates = cell.equations(x, (first, *others), w, mask[..., : first.shape[-1]])
        return (h, *others, h, mask), gates
    (h, *others), gates = cell.equations(x, (h, *others), w, mask)
    return (h * mask, *others, h, mask), gates


def with_mask(cell: Cell) -> Cell:
    return replace(
        cell,
        name=f"{cell.name}_masked",
        state_names=(*cell.state_names, "", ""),
        equations=partial(_equations, cell),
        output=cell.states,
        gradient_reads_output=True,  # so that the masked operand is saved
        torch_operator=None,
        onnx=None,
    )
