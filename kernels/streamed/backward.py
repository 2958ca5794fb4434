"""A layer's whole backward pass through time in one launch, with the weights read from L2.

A stage first finishes the matmul of the stage that follows it in time, whose gradients all blocks have just stored,
and then goes back through its own update.
"""

import triton
import triton.language as tl

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Saved
from ..step.arguments import Gradients
from ..step.backward import (
    add_to,
    fetch,
    output_gradient_pointers,
    step_backward,
    store_pre_gradients,
    store_vector_gradients,
)
from ..step.dot import add_products
from ..step.tiles import (
    Tile,
    is_given,
    load_each,
    load_state,
    load_vectors,
    locate,
    of_direction,
    pointers,
    store_state,
    time_of,
    zeros,
)
from .common import carried, nth_tile, tile_count, wait_for_all
from .transfer import carry_in, carry_out


@triton.jit
def _through_matrix(
    total: tl.tensor,
    buffer: tl.tensor,
    SIZE: tl.constexpr,
    matrix: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    tile: Tile,
    row: tl.tensor,
    valid: tl.tensor,
    FORM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """total + buffer[the tile's rows, :DEPTH] @ matrix[:DEPTH, the tile's units]. A direction's row has SIZE values."""
    rows = buffer + ((row + tile.sample) * FORM.directions + tile.direction) * SIZE
    rights, within = (matrix + tile.unit,), tile.unit < WIDTH
    return add_products((total,), rows, valid, 1, rights, within, WIDTH, DEPTH, TILING.depth, FORM)[0]


@triton.jit
def _operand_gradient(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tile: Tile,
    weights: Weights,
    sequences: Sequences,
    gradients: Gradients,
    FORM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """d_pre @ W_hh[:, the tile's units], for the stage FORM at `step`. Zero past the last step."""
    total = zeros(tile, 1)[0]
    if step < steps:
        time = time_of(step, steps, tile, FORM)
        place, valid = locate(tile, time, sequences, batch), time < tile.length
        SIZE: tl.constexpr = FORM.all_slots * FORM.hidden
        WHOLE: tl.constexpr = (2 * FORM.gates - FORM.slots) * FORM.hidden  # a split gate's recurrent part comes last
        d_pre = gradients.pre + FORM.first_gate * FORM.hidden
        w_hh = of_direction(weights.w_hh, tile.direction) + FORM.first_gate * FORM.hidden * FORM.width
        total = _through_matrix(total, d_pre, SIZE, w_hh, WHOLE, FORM.width, tile, place.row, valid, FORM, TILING)
        if FORM.slots > FORM.gates:
            d_pre, w_hh = d_pre + WHOLE + FORM.hidden, w_hh + WHOLE * FORM.width
            total = _through_matrix(
                total, d_pre, SIZE, w_hh, FORM.hidden, FORM.width, tile, place.row, valid, FORM, TILING
            )
        if sequences.reset is not None and FORM.stage == 0:
            total = tl.where(place.reset, 0.0, total)
    return total


@triton.jit
def _undo_stage(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    saved: Saved,
    gradients: Gradients,
    scratch: tl.tensor,
    STAGES: tl.constexpr,
    STAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    FORM: tl.constexpr = STAGES[STAGE]
    NEXT: tl.constexpr = STAGES[(STAGE + 1) % FORM.stages]
    turn = (steps - step) * FORM.stages - 1 - FORM.stage
    for index in tl.range(tl.program_id(0), tile_count(batch, FORM, TILING), tl.num_programs(0), num_stages=1):
        tile = nth_tile(index, sequences, steps, batch, FORM, TILING)
        time = time_of(step, steps, tile, FORM)
        place = locate(tile, time, sequences, batch)
        fetched = fetch(tile, place, sequences, saved, gradients, load_each, FORM)
        vectors = load_vectors(weights, tile.direction, tile.unit, FORM)
        d_state = load_state(carried(scratch, turn, batch, 0, FORM.states, FORM), tile, batch, None, FORM)
        if FORM.projected:
            w_hr, valid = of_direction(weights.w_hr, tile.direction), time < tile.length
            d_first = zeros(tile, 1)[0]
            d_first = _through_matrix(
                d_first,
                gradients.projection,
                FORM.width,
                w_hr,
                FORM.width,
                FORM.hidden,
                tile,
                place.row,
                valid,
                FORM,
                TILING,
            )
        else:
            later = step + 1 if NEXT.stage == 0 else step
            d_first = _operand_gradient(later, steps, batch, tile, weights, sequences, gradients, NEXT, TILING)
        d_pre, d_peep, d_state = step_backward(
            fetched, vectors, add_to(d_state, 0, d_first), tile, place, sequences, FORM
        )
        store_pre_gradients(d_pre, tile, place, gradients, FORM)
        if gradients.vectors is not None:
            store_vector_gradients(d_pre, d_peep, tile, gradients, step < steps - 1, FORM)
        store_state(carried(scratch, turn + 1, batch, 0, FORM.states, FORM), d_state, tile, batch, None, FORM)


@triton.jit
def _undo_projection(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    gradients: Gradients,
    scratch: tl.tensor,
    FORM: tl.constexpr,
    PROJECTION: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Stores the whole gradient of the step's output. Padding passes the state's gradient on to the step before."""
    turn = steps - 1 - step
    for index in tl.range(tl.program_id(0), tile_count(batch, PROJECTION, TILING), tl.num_programs(0), num_stages=1):
        tile = nth_tile(index, sequences, steps, batch, PROJECTION, TILING)
        place = locate(tile, time_of(step, steps, tile, FORM), sequences, batch)
        at = output_gradient_pointers(tile, place, sequences, gradients, PROJECTION)
        dy = tl.load(at, place.active & is_given(gradients.y), 0.0)
        d_state = load_state(carried(scratch, turn, batch, FORM.states, 1, FORM), tile, batch, None, PROJECTION)[0]
        d_state += _operand_gradient(step + 1, steps, batch, tile, weights, sequences, gradients, FORM, TILING)
        whole = tl.where(place.active, d_state + dy, 0.0)
        tl.store(pointers(gradients.projection, place.row, tile, 1, PROJECTION), whole, place.exists)
        passed = (tl.where(place.active, 0.0, d_state),)
        store_state(carried(scratch, turn + 1, batch, FORM.states, 1, FORM), passed, tile, batch, None, PROJECTION)


@triton.jit
def streamed_backward(
    steps: tl.int32,
    batch: tl.int32,
    weights: Weights,
    sequences: Sequences,
    d_final: tl.tuple,
    d_initial: tl.tuple,
    saved: Saved,
    gradients: Gradients,
    scratch: tl.tensor,
    STAGES: tl.constexpr,
    PROJECTION: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """The grid is that of `streamed_forward`."""
    FORM: tl.constexpr = STAGES[0]
    carry_in(d_final, scratch, sequences, steps, batch, FORM, PROJECTION, TILING)
    tl.debug_barrier()  # enough: a block reads only its own tiles of the carried gradients
    waits = 0
    for done in tl.range(steps, num_stages=1):  # a pipelined loop would load a step's operand before the wait for it
        step = steps - 1 - done
        if FORM.projected:
            _undo_projection(step, steps, batch, weights, sequences, gradients, scratch, FORM, PROJECTION, TILING)
            waits = wait_for_all(scratch, waits)
        for k in tl.static_range(FORM.stages - 1, -1, -1):
            _undo_stage(step, steps, batch, weights, sequences, saved, gradients, scratch, STAGES, k, TILING)
            waits = wait_for_all(scratch, waits)

    if is_given(d_initial[0]):
        last = carried(scratch, steps * FORM.stages, batch, 0, len(d_initial), FORM)
        OPERAND: tl.constexpr = PROJECTION if FORM.projected else FORM
        passed = carried(scratch, steps, batch, FORM.states, 1, FORM) if FORM.projected else last[:1]
        for index in tl.range(tl.program_id(0), tile_count(batch, OPERAND, TILING), tl.num_programs(0), num_stages=1):
            tile = nth_tile(index, sequences, steps, batch, OPERAND, TILING)
            d_first = load_state(passed, tile, batch, None, OPERAND)[0]
            d_first += _operand_gradient(0, steps, batch, tile, weights, sequences, gradients, FORM, TILING)
            store_state(d_initial[:1], (d_first,), tile, batch, sequences.order, OPERAND)
        if len(d_initial) > 1:
            carry_out(d_initial[1:], last[1:], sequences, steps, batch, FORM, TILING)
