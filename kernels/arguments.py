"""What both kernel families are given.

A row is one sample at one time step. Every buffer with rows is contiguous, [rows, directions, n * hidden].
States are [directions, batch, hidden]. Parameters come as a tuple with a tensor for each direction.
Whatever is None is compiled out.
"""

from typing import NamedTuple

from torch import Tensor


class Form(NamedTuple):
    """The compile-time facts about a layer's stage. In a kernel it is F, with the formulas `step` and `gradient`."""

    hidden: int
    directions: int
    all_gates: int
    all_slots: int
    stages: int
    stage: int
    first_gate: int
    gates: int
    slots: int
    states: int
    peepholes: int
    exact: bool


class Parameters(NamedTuple):
    w_hh: tuple[Tensor, ...]
    b_ih: tuple[Tensor, ...] | None
    b_hh: tuple[Tensor, ...] | None
    peephole: tuple[Tensor, ...] | None


class Sequences(NamedTuple):
    lengths: Tensor | None  # [batch]
    offsets: Tensor | None  # [steps]: each step's first row, for packed input
    reset: Tensor | None  # [rows]


class Saved(NamedTuple):
    """What forward keeps for backward."""

    pre: Tensor | None  # pre-activations less their biases, so that rounding them costs no more than TF32 does
    operand: Tensor | None  # the first state before each stage, where the output cannot stand in for it
    others: Tensor | None  # the other states before each stage, in float32


class Outputs(NamedTuple):
    y: Tensor | None
    gates: Tensor | None
    cells: Tensor | None


class Gradients(NamedTuple):
    y: Tensor | None  # read
    cells: Tensor | None  # read
    pre: Tensor  # written
    vectors: Tensor | None  # written: partial sums of the gradients of b_ih, b_hh and the peepholes, side by side
