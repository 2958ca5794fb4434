"""What the kernels are told about a traced cell, and the plan that follows. Needs no Triton."""

from typing import Any, NamedTuple

import torch

from ...call import Signature
from ...definitions.cell import Cell, Stage
from ..device import plan_for
from ..plan import Plan, Resident

LIGHT_COLUMNS = 10  # saved values and vectors' gradients of a unit. With more, a cell needs a peephole LSTM's registers
MOST_WEIGHTS_IN_A_BLOCK = 4 * 128 * 128


class Description(NamedTuple):
    """A call's tensors, in their order:

    inputs    [steps, batch, heads, inputs, hidden], if there are any; or with `features`, the
              [steps, batch, features] and the [heads * inputs * hidden, features] that they are the product of
    weight    [heads, every product's gates, hidden, hidden], if there are any
    vectors   each [heads, its count, hidden]
    states    each [batch, heads, hidden]

    The output is [steps, batch, outputs, heads, hidden].
    """

    device: torch.device
    dtype: torch.dtype  # of the matmuls
    exact: bool
    heads: int
    hidden: int  # units in a head
    inputs: int
    outputs: int
    gates: tuple[int, ...]  # of each product
    vector_counts: tuple[int, ...]
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    vector_dtypes: tuple[torch.dtype, ...]
    state_dtypes: tuple[torch.dtype, ...]
    output_dtype: torch.dtype
    constants: int  # how many of the states, from the last, never change and are never reset
    returned: tuple[int, ...]  # the states whose final values are results
    reverse: bool
    ragged: bool
    reset: bool
    differentiable: bool
    features: int = 0


class Phase(NamedTuple):
    """The part of a streamed step between two waits. Vectors pass from phase to phase through numbered buffers."""

    product: int  # whose operand it gives, or -1
    summed: int  # how many values it gives to be summed over units
    spreads: int  # how many of those, from the first, also give their spread
    first_sum: int  # the buffer of the first partial sum
    first_handed: int  # the buffer of the first value that it hands on
    first_columns: tuple[int, ...]  # where each value goes, in the first group that it stores
    second_columns: tuple[int, ...]


class Formulas(NamedTuple):
    source: str
    phases: tuple[tuple[Phase, ...], ...]  # of each pass; none for a resident loop
    buffers: int  # that the phases use; in a resident loop, the values that a step's sums exchange
    saved_columns: int
    gradient_columns: int  # the inputs' gradients, and then those of products that have their own
    vector_columns: int
    first_of_gates: tuple[int, ...]  # among the gradient columns, for each product
    first_of_vectors: tuple[int, ...]  # among the vector columns, for each tensor of vectors, or -1


def _no_formula(*arguments: Any) -> Any:
    raise NotImplementedError("a traced cell's formulas are in its source")


def as_signature(description: Description, gates: tuple[int, ...], carried: int, is_heavy: bool = False) -> Signature:
    """The built-in layer of the same sizes, for the planner and the buffers' layout."""
    d, stages = description, tuple(Stage(_no_formula, _no_formula, count) for count in gates)
    cell = Cell("traced", ("",) * sum(gates), ("",) * carried, _no_formula, stages, peepholes=int(is_heavy))
    return Signature(
        *("triton", cell, 1, d.heads, d.hidden, d.hidden, d.hidden, False, False),
        *(d.device, d.dtype, d.input_dtype, d.weight_dtype, d.state_dtypes[0], d.exact),
        is_cell=False,
        batch_first=False,
        stateful=True,
        packed=False,
        ragged=d.ragged,
        reset=d.reset,
        trace=False,
        differentiable=d.differentiable,
        one_step=False,
        very_long=False,
    )


def streamed_plan_for(description: Description, batch: int, reason: str) -> Plan:
    """As for a cell with several stages, which is always streamed."""
    gates = (max(description.gates, default=1),) * 2
    return plan_for(as_signature(description, gates, 1), batch)._replace(reason=reason)


def resident_plan_for(description: Description, formulas: Formulas, batch: int) -> Plan:
    """It is streamed if the weights do not fit."""
    d, is_heavy = description, formulas.saved_columns + formulas.vector_columns > LIGHT_COLUMNS
    plan = plan_for(as_signature(d, d.gates, len(d.state_dtypes), is_heavy), batch)
    if isinstance(tiling := plan.tiling, Resident):
        overflows = tiling.blocks == 1 and d.gates[0] * tiling.units**2 > MOST_WEIGHTS_IN_A_BLOCK
        if overflows or (tiling.directions_in_turn and formulas.buffers):  # a sum finds its head by the grid
            return streamed_plan_for(d, batch, "the recurrent weights do not fit in registers")
    return plan
