"""Everything in a forward step but the recurrent matmul, for both kernel families."""

import triton
import triton.language as tl

from ...call import Sequences
from ..buffers import Outputs, Saved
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
        from_state, state = keep_where(~place.reset, from_state), keep_where(~place.reset, state)
    pre = to_slots(from_input, from_state, FORM)
    after, gates = FORM.step(FORM, add_each(pre, bias) if len(bias) > 0 else pre, peep, state)
    if sequences.lengths is not None:
        after = select_each(place.active, after, state)
    return after, (pre, state, after, gates)


@triton.jit
def record(
    values: tl.tuple, tile: Tile, place: Place, sequences: Sequences, outputs: Outputs, saved: Saved, FORM: tl.constexpr
) -> None:
    """Padding is written too, so that every result repeats: with zeros, where the caller or a GEMM will read it."""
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
            tl.store(pointers(outputs.y, place.row, tile, 1, FORM), after[0], place.exists)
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
