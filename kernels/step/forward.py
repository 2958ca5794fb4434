"""Everything in a forward step but the recurrent matmul, for both kernel families."""

import triton
import triton.language as tl

from ...call import Sequences
from ..buffers import Outputs, Saved
from .masking import masked_step
from .tiles import (
    Place,
    Tile,
    add_each,
    columns,
    gate_pointers,
    keep_where,
    pointers,
    saved_pointers,
    select_each,
    store_each,
    to_slots,
)
from .traced import after_reset, as_floats, store_columns, store_output, units_of


@triton.jit
def step_forward(
    from_input: tl.tuple,
    from_state: tl.tuple,
    vectors: tl.tuple,
    state: tl.tuple,
    place: Place,
    sequences: Sequences,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Returns the new state, and what `record` stores."""
    bias, peep = vectors
    if sequences.reset is not None and FORM.stage == 0:
        from_state, state = keep_where(~place.reset, from_state), after_reset(state, place, sequences, FORM)
    if FORM.traced:
        units = units_of(place, sequences, FORM)
        after, kept, output = FORM.step(FORM, place.active, state, as_floats(from_input), peep, from_state, units)
        values = ((), state, after, output, kept)
    else:
        pre = to_slots(from_input, from_state, FORM)
        after, gates = masked_step(add_each(pre, bias) if len(bias) > 0 else pre, peep, state, FORM)
        if sequences.lengths is not None:
            after = select_each(place.active, after, state)
        values = (pre, state, after, gates)
    return after, values


@triton.jit
def _record_traced(
    values: tl.tuple, tile: Tile, place: Place, outputs: Outputs, saved: Saved, FORM: tl.constexpr
) -> None:
    """The output is in the gates' place. A time loop's blank values for padding are zeros, with nothing to save."""
    for k in tl.static_range(FORM.outputs):
        store_output(outputs.y, values[3][k % len(values[3])], k, tile, place, FORM)
    if saved.operand is not None:
        store_columns(saved.operand, keep_where(place.active, values[1][:1]), tile, place, 1, FORM)
    if saved.floats is not None and len(values) > 4:
        store_columns(saved.floats, values[4], tile, place, FORM.float_columns, FORM)


@triton.jit
def _record_built_in(
    values: tl.tuple, tile: Tile, place: Place, sequences: Sequences, outputs: Outputs, saved: Saved, FORM: tl.constexpr
) -> None:
    pre, before, after, gates = values
    operand = before[:1]
    if sequences.lengths is not None and sequences.offsets is None:
        operand = keep_where(place.active, operand)
        after, gates = keep_where(place.active, after), keep_where(place.active, gates)
    if FORM.projected:  # the output and the operand are the projection's to store
        if saved.unprojected is not None:
            tl.store(pointers(saved.unprojected, place.row, tile, 1, FORM), after[0], place.exists)
    else:
        if outputs.y is not None and FORM.stage == FORM.stages - 1:
            tl.store(pointers(outputs.y, place.row, tile, 1, FORM), after[FORM.output], place.exists)
        if saved.operand is not None:
            at = pointers(saved.operand, place.row, tile, FORM.stages, FORM)
            store_each(columns(at, FORM.stage, 1, FORM), place.exists, operand)
    if outputs.gates is not None:
        store_each(gate_pointers(outputs.gates, place.row, tile, FORM.all_gates, FORM.gates, FORM), place.exists, gates)
    if outputs.other_states is not None and FORM.stage == FORM.stages - 1:
        at = pointers(outputs.other_states, place.row, tile, FORM.other_states, FORM)
        store_each(columns(at, 0, FORM.other_states, FORM), place.exists, after[1 : 1 + FORM.other_states])
    if saved.halves is not None or saved.floats is not None:
        store_each(saved_pointers(saved, place.row, tile, FORM), place.exists, pre + before[1:])


@triton.jit
def record(
    values: tl.tuple, tile: Tile, place: Place, sequences: Sequences, outputs: Outputs, saved: Saved, FORM: tl.constexpr
) -> None:
    """Padding is written too, so that every result repeats: with zeros, where the caller or a GEMM will read it."""
    if FORM.traced:
        _record_traced(values, tile, place, outputs, saved, FORM)
    else:
        _record_built_in(values, tile, place, sequences, outputs, saved, FORM)
