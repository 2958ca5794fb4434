"""Everything in a backward step but the recurrent matmul, for both kernel families."""

import triton
import triton.language as tl

from ...call import Sequences
from ..buffers import Saved
from .arguments import Gradients
from .masking import masked_gradient
from .tiles import (
    Place,
    Tile,
    add_each,
    columns,
    gate_pointers,
    is_given,
    keep_where,
    load_each,
    pointers,
    recurrent_slots,
    saved_pointers,
    select_each,
    store_each,
    zeros,
)
from .traced import after_reset, as_floats, load_saved, store_columns, units_of


@triton.jit
def output_gradient_pointers(
    tile: Tile, place: Place, sequences: Sequences, gradients: Gradients, FORM: tl.constexpr
) -> tl.tensor:
    """The gradient of y is the one buffer whose rows need not be time-major."""
    if sequences.offsets is not None:
        at = pointers(gradients.y, place.row, tile, 1, FORM)
    else:
        size: tl.constexpr = FORM.outputs * FORM.directions * FORM.hidden
        within_step = (tile.first + tile.sample) * gradients.y_sample_rows * size + tile.direction * FORM.hidden
        at = gradients.y + (within_step + tile.unit) + place.time * (gradients.y_step_rows.to(tl.int64) * size)
    return at


@triton.jit
def fetch(
    tile: Tile,
    place: Place,
    sequences: Sequences,
    saved: Saved,
    gradients: Gradients,
    FORM: tl.constexpr,
) -> tl.tuple:
    """What `step_backward` reads, apart so that a time loop can load it early."""
    if FORM.traced:
        pre, others = load_saved(tile, place, saved, FORM), ()
    else:
        kept = load_each(saved_pointers(saved, place.row, tile, FORM), place.active)
        pre, others = kept[: FORM.slots], kept[FORM.slots :]
    operand, dy, d_others = zeros(tile, 1), (), ()
    if FORM.gradient_reads_output:
        at = pointers(saved.operand, place.row, tile, FORM.stages, FORM)
        operand = load_each(columns(at, FORM.stage, 1, FORM), place.active)
    if gradients.y is not None and FORM.stage == FORM.stages - 1 and not FORM.projected:
        at = output_gradient_pointers(tile, place, sequences, gradients, FORM)
        for k in tl.static_range(FORM.outputs):
            dy += load_each((at + k * FORM.directions * FORM.hidden,), place.active & is_given(gradients.y))
    if gradients.other_states is not None and FORM.stage == FORM.stages - 1:
        at = pointers(gradients.other_states, place.row, tile, FORM.other_states, FORM)
        d_others = load_each(columns(at, 0, FORM.other_states, FORM), place.active & is_given(gradients.other_states))
    return pre, operand + others, dy, d_others


@triton.jit
def add_to(state: tl.tuple, INDEX: tl.constexpr, value: tl.tensor) -> tl.tuple:
    return state[:INDEX] + (state[INDEX] + value.to(tl.float32),) + state[INDEX + 1 :]


@triton.jit
def _built_in_gradient(
    fetched: tl.tuple,
    vectors: tl.tuple,
    d_after: tl.tuple,
    tile: Tile,
    place: Place,
    sequences: Sequences,
    FORM: tl.constexpr,
) -> tl.tuple:
    pre, before, dy, d_others = fetched
    bias, peep = vectors
    if len(dy) > 0:
        d_after = add_to(d_after, FORM.output, dy[0])
    for k in tl.static_range(len(d_others)):
        d_after = add_to(d_after, 1 + k, d_others[k])
    pre, before = as_floats(pre), as_floats(before)
    d_pre, d_peep, d_before = masked_gradient(
        add_each(pre, bias) if len(bias) > 0 else pre, peep, before, d_after, tile, FORM
    )
    d_before = select_each(tile.inside, d_before, d_before)  # gives a constant the tile's shape
    if sequences.lengths is not None:
        d_pre, d_peep = keep_where(place.active, d_pre), keep_where(place.active, d_peep)
        d_before = select_each(place.active, d_before, d_after)
    return d_pre, d_peep, d_before


@triton.jit
def step_backward(
    fetched: tl.tuple,
    vectors: tl.tuple,
    d_after: tl.tuple,
    tile: Tile,
    place: Place,
    sequences: Sequences,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Returns the gradients of the pre-activations and peepholes, and the cell's part of the earlier state's."""
    if FORM.traced:
        dy, units = as_floats(fetched[2]), units_of(place, sequences, FORM)
        d_before, d_pre, d_peep = FORM.gradient(FORM, place.active, d_after, fetched[0], dy, vectors[1], units)
    else:
        d_pre, d_peep, d_before = _built_in_gradient(fetched, vectors, d_after, tile, place, sequences, FORM)
    return d_pre, d_peep, after_reset(d_before, place, sequences, FORM)


@triton.jit
def store_pre_gradients(d_pre: tl.tuple, tile: Tile, place: Place, gradients: Gradients, FORM: tl.constexpr) -> None:
    if FORM.traced:
        store_columns(gradients.pre, d_pre, tile, place, FORM.slots, FORM)
    else:
        store_each(gate_pointers(gradients.pre, place.row, tile, FORM.all_slots, FORM.slots, FORM), place.exists, d_pre)


@triton.jit
def store_vector_gradients(
    d_pre: tl.tuple, d_peep: tl.tuple, tile: Tile, gradients: Gradients, add: tl.tensor, FORM: tl.constexpr
) -> None:
    BIAS: tl.constexpr = 0 if FORM.traced else FORM.all_gates
    at = pointers(gradients.vectors, tile.first, tile, 2 * BIAS + FORM.peepholes, FORM)
    parts = ((), (), d_peep) if FORM.traced else (d_pre[: FORM.gates], recurrent_slots(d_pre, FORM), d_peep)
    wanted = tile.inside & is_given(gradients.vectors)
    for k in tl.static_range(3):
        ats = columns(at, k * BIAS + FORM.first_gate, len(parts[k]), FORM)
        store_each(ats, wanted, add_each(parts[k], load_each(ats, wanted & add)))
