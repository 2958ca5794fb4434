"""The kernels' arguments, and their types for a signature.

States are [directions, batch, width], and each field of `Weights` has an address for each direction. What is None among
the types is compiled out. What a caller may or may not have, such as an initial state, is a null pointer, and needs no
other kernel.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...call import Sequences, Signature
from ...definitions.cell import Stage, Weights
from ..buffers import Input, Outputs, Saved, float_columns, half_slots, output_buffers, saved_buffers
from ..triton_internals import INT32, INT64, Constants, Pointer, as_device_function
from .activations import math_functions

TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Form(NamedTuple):
    """The compile-time facts about one stage of a layer. In a kernel it is FORM, with the formulas and their `math`."""

    dtype: Any  # of the matmuls' operands
    exact: bool
    directions: int
    hidden: int
    width: int  # of the recurrent matmul's operand
    projected: bool
    all_gates: int
    all_slots: int
    stages: int
    states: int  # with the scratch states
    other_states: int  # those after the first, without the scratch states
    peepholes: int
    gradient_reads_output: bool
    half_columns: int  # of `Saved.halves`
    float_columns: int

    stage: int
    first_gate: int
    gates: int
    inputs: int  # columns that a step reads from the input's projection
    slots: int
    saved_columns: tuple[int, ...]  # of each slot, then each state after the first; counted through halves, then floats

    output: int = 0  # the state that is the step's output. If not the first, that one is it times the mask after it
    constants: int = 0  # how many of the states, from the last before the scratch states, a reset leaves alone
    traced: bool = False  # `kernels/traced/` has made this form, and the directions are heads
    reverse: bool = False
    outputs: int = 1  # vectors in a step's output, each with all the directions
    exchanged: int = 0  # values that a resident step's sums over units pass between warps or blocks


class Gradients(NamedTuple):
    y: Any  # read; null for zeros
    y_step_rows: Any  # its strides, in rows
    y_sample_rows: Any
    other_states: Any  # read; null for zeros
    pre: Any  # written
    projection: Any  # written: of each step's output, from all its uses
    vectors: Any  # written, unless null: partial sums of the gradients of b_ih, b_hh and the peepholes, side by side


class Alignment(NamedTuple):
    """Which of the caller's tensors start on 16 bytes. Only where their rows do: no slice or offset then changes it."""

    input: bool
    weights: bool
    states: bool


def _vector(signature: Signature) -> int:
    """The values of the narrowest type in 16 bytes."""
    return 16 // min(signature.dtype.itemsize, signature.input_dtype.itemsize, signature.weight_dtype.itemsize)


def alignment_of(signature: Signature) -> Alignment:
    s, vector = signature, _vector(signature)
    widths = (s.features, s.directions * s.width)[: s.layers]
    return Alignment(
        input=all(width % vector == 0 for width in widths),
        weights=s.cell.gates * s.hidden * s.weight_dtype.itemsize % 16 == 0,
        states=all(width * s.state_dtype.itemsize % 16 == 0 for width in s.state_widths),
    )


@cache
def _formulas(stage: Stage) -> dict[str, Any]:
    annotations = {"Math": tl.constexpr, "Value": tl.tensor, "Values": tl.tuple}
    return {name: as_device_function(getattr(stage, name), annotations) for name in ("step", "gradient")}


def make_form(signature: Signature, stage: int) -> Form:
    s, cell, halves = signature, signature.cell, half_slots(signature)
    first_gate, gates = sum(each.gates for each in cell.stages[:stage]), cell.stages[stage].gates
    slots = range(first_gate, first_gate + gates + cell.splits_last_gate)
    slot_order = [*halves, *[slot for slot in range(cell.slots) if slot not in halves]]
    first_state = cell.slots + stage * (cell.carried - 1)
    return Form(
        dtype=TRITON_TYPES[s.dtype],
        exact=s.exact,
        directions=s.directions,
        hidden=s.hidden,
        width=s.width,
        projected=s.projected,
        all_gates=cell.gates,
        all_slots=cell.slots,
        stages=len(cell.stages),
        states=cell.carried,
        other_states=cell.states - 1,
        peepholes=cell.peepholes,
        gradient_reads_output=cell.gradient_reads_output,
        half_columns=len(halves),
        float_columns=float_columns(s),
        stage=stage,
        first_gate=first_gate,
        gates=gates,
        inputs=gates,
        slots=len(slots),
        saved_columns=(*map(slot_order.index, slots), *range(first_state, first_state + cell.carried - 1)),
        output=cell.output,
        constants=int(cell.output > 0),
    )


class Types:
    """Stand-ins for the arguments of a stack's kernels, to compile them with."""

    def __init__(self, signature: Signature) -> None:
        s, self.signature, self.alignment = signature, signature, alignment_of(signature)
        self.stages = tuple(
            Constants(make_form(s, index), **_formulas(stage), **math_functions(s.exact))
            for index, stage in enumerate(s.cell.stages)
        )
        self.input_vector = _vector(s) if self.alignment.input else 1  # divides the input's width and strides
        self.rows, self.scratch = Pointer(s.dtype), Pointer(torch.float32)
        weight = Pointer(s.weight_dtype, self.alignment.weights)
        self.weights = Weights(**dict.fromkeys(s.weight_names, (weight,) * s.directions))
        self.states = (Pointer(s.state_dtype, self.alignment.states),) * s.cell.states
        indices = Pointer(torch.int64, aligned=False)
        self.sequences = Sequences(
            lengths=indices if s.ragged else None,
            offsets=indices if s.packed else None,
            order=indices if s.packed else None,
            reset=Pointer(torch.bool, aligned=False) if s.reset else None,
        )
        self.outputs = Outputs(*[each and Pointer(each.dtype) for each in output_buffers(s)])
        self.saved = Saved(*[each and Pointer(each.dtype, each.row_bytes % 16 == 0) for each in saved_buffers(s)])
        self.vector_row = (
            s.directions * (2 * s.cell.gates + s.cell.peepholes) * s.hidden * (s.bias or s.cell.peepholes > 0)
        )
        self.gradients = Gradients(
            y=self.outputs.y,
            y_step_rows=INT32,
            y_sample_rows=INT32,
            other_states=self.outputs.other_states,
            pre=self.rows,
            projection=self.rows if s.projected else None,
            vectors=self.scratch if self.vector_row else None,
        )

    def input(self, dtype: torch.dtype) -> Input:
        return Input(Pointer(dtype, self.alignment.input), INT64, INT64)
