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
from ..step.tiles import (
    Tile,
    add_each,
    is_given,
    load_state,
    load_vectors,
    locate,
    pointers,
    recurrent_slots,
    saved_pointers,
    store_state,
    time_of,
    zeros,
)
from .common import carried, nth_tile, tile_count
from .matmul import multiply, set_up, store_operand, wait_for_operand
from .transfer import carry_in, carry_out


@triton.jit
def _from_later_step(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    index: tl.tensor,
    tile: Tile,
    weights: Weights,
    sequences: Sequences,
    saved: Saved,
    scratch: tl.tensor,
    FORM: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> tl.tensor:
    """The gradient of the output of `step` as the next step's operand, where -1 stands for the initial state."""
    total = zeros(tile, 1)[0]
    if step + 1 < steps:
        total = multiply(scratch, weights, step, batch, index, tile, FORM, PRODUCTS, 0)[0]
        later = locate(tile, time_of(step + 1, steps, tile, FORM), sequences, batch)
        if FORM.projected and FORM.output > 0:  # recurrent dropout's mask is the last state that was saved
            total *= tl.load(saved_pointers(saved, later.row, tile, FORM)[FORM.slots + FORM.output], later.active, 0.0)
        if sequences.reset is not None:
            total = tl.where(later.reset, 0.0, total)
    return total


@triton.jit
def _no_sums(FORM: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Zeros for the gradients of a stage's pre-activations, then of the peepholes."""
    sums = ()
    for _ in tl.static_range(FORM.slots + FORM.peepholes):
        sums += (tl.zeros((TILING.samples, TILING.units), tl.float32),)
    return sums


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
    sums: tl.tuple,
    STAGES: tl.constexpr,
    STAGE: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Returns `sums`, with this step added: a block with one tile keeps the vectors' gradients until the last step."""
    FORM: tl.constexpr = STAGES[STAGE]
    OWN: tl.constexpr = len(PRODUCTS) - 1 - FORM.stage
    NEXT: tl.constexpr = (OWN + 1) % len(PRODUCTS)
    turn, tiles = (steps - step) * FORM.stages - 1 - FORM.stage, tile_count(batch, FORM, TILING)
    has_several = tl.program_id(0) + tl.num_programs(0) < tiles
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        tile = nth_tile(index, sequences, steps, batch, FORM, TILING)
        place = locate(tile, time_of(step, steps, tile, FORM), sequences, batch)
        fetched = fetch(tile, place, sequences, saved, gradients, FORM)
        vectors = load_vectors(weights, tile.direction, tile.unit, FORM)
        d_state = load_state(carried(scratch, turn, batch, 0, FORM.states, FORM), tile, batch, None, FORM)
        if OWN == 0:
            d_first = _from_later_step(
                step, steps, batch, index, tile, weights, sequences, saved, scratch, FORM, PRODUCTS
            )
        else:
            d_first = multiply(scratch, weights, step, batch, index, tile, FORM, PRODUCTS, OWN)[0]
        d_pre, d_peep, d_state = step_backward(
            fetched, vectors, add_to(d_state, 0, d_first), tile, place, sequences, FORM
        )
        operand = recurrent_slots(d_pre, FORM)
        store_operand(operand, scratch, step - 1 if NEXT == 0 else step, batch, tile, FORM, PRODUCTS, NEXT)
        store_pre_gradients(d_pre, tile, place, gradients, FORM)
        store_state(carried(scratch, turn + 1, batch, 0, FORM.states, FORM), d_state, tile, batch, None, FORM)
        if gradients.vectors is not None:
            sums = add_each(sums, d_pre + d_peep)
            if has_several | (step == 0):
                stored_before = has_several & (step < steps - 1)
                store_vector_gradients(sums[: FORM.slots], sums[FORM.slots :], tile, gradients, stored_before, FORM)
                sums = _no_sums(FORM, TILING)
    return sums


@triton.jit
def _undo_projection(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    saved: Saved,
    gradients: Gradients,
    scratch: tl.tensor,
    FORM: tl.constexpr,
    PROJECTION: tl.constexpr,
    PRODUCTS: tl.constexpr,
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
        d_state += _from_later_step(step, steps, batch, index, tile, weights, sequences, saved, scratch, FORM, PRODUCTS)
        whole = tl.where(place.active, d_state + dy, 0.0)
        store_operand((whole,), scratch, step, batch, tile, PROJECTION, PRODUCTS, 1)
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
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """The grid is that of `streamed_forward`."""
    FORM: tl.constexpr = STAGES[0]
    for k in tl.static_range(len(PRODUCTS)):
        set_up(scratch, weights, batch, FORM, PRODUCTS, k)
    carry_in(d_final, scratch, sequences, steps, batch, FORM, PROJECTION, TILING)
    tl.debug_barrier()  # enough: a block reads only its own tiles of the carried gradients
    waits, sums = 0, ()
    for k in tl.static_range(FORM.stages):
        sums += (_no_sums(tl.constexpr(STAGES[k]), TILING),)
    for done in tl.range(steps, num_stages=1):  # a pipelined loop would load a step's operand before the wait for it
        step, updated = steps - 1 - done, ()
        if done > 0:
            waits = wait_for_operand(scratch, waits, weights, step, batch, FORM, PRODUCTS, 0, TILING)
        if FORM.projected:
            _undo_projection(
                step, steps, batch, weights, sequences, saved, gradients, scratch, FORM, PROJECTION, PRODUCTS, TILING
            )
        for k in tl.static_range(FORM.stages - 1, -1, -1):
            if k < len(PRODUCTS) - 1:
                waits = wait_for_operand(
                    scratch, waits, weights, step, batch, FORM, PRODUCTS, len(PRODUCTS) - 1 - k, TILING
                )
            of_stage = _undo_stage(
                step, steps, batch, weights, sequences, saved, gradients, scratch, sums[k], STAGES, k, PRODUCTS, TILING
            )
            updated = (of_stage,) + updated
        sums = updated

    if is_given(d_initial[0]):
        wait_for_operand(scratch, waits, weights, -1, batch, FORM, PRODUCTS, 0, TILING)
        last = carried(scratch, steps * FORM.stages, batch, 0, len(d_initial), FORM)
        OPERAND: tl.constexpr = PROJECTION if FORM.projected else FORM
        passed = carried(scratch, steps, batch, FORM.states, 1, FORM) if FORM.projected else last[:1]
        for index in tl.range(tl.program_id(0), tile_count(batch, OPERAND, TILING), tl.num_programs(0), num_stages=1):
            tile = nth_tile(index, sequences, steps, batch, OPERAND, TILING)
            d_first = load_state(passed, tile, batch, None, OPERAND)[0]
            d_first += _from_later_step(
                -1, steps, batch, index, tile, weights, sequences, saved, scratch, FORM, PRODUCTS
            )
            store_state(d_initial[:1], (d_first,), tile, batch, sequences.order, OPERAND)
        if len(d_initial) > 1:
            carry_out(d_initial[1:], last[1:], sequences, steps, batch, FORM, TILING)
