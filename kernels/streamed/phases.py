"""Either pass of a traced cell in one launch, with the weights read from L2. The grid is (blocks, heads).

A step is some phases, with a wait for all blocks before each but the first. That one follows the last phase of the
step before at once, so the state stays in registers. A phase takes a product and some sums over units, and gives the
next operand, the next values to sum, and values for later phases. Those pass through the carried buffers, on the side
of their step.
"""

import triton
import triton.language as tl

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Outputs, Saved
from ..step.arguments import Gradients
from ..step.backward import fetch
from ..step.tiles import (
    Place,
    Tile,
    gate_pointers,
    load_each,
    load_state,
    load_vectors,
    locate,
    pointers,
    store_state,
    time_of,
)
from ..step.traced import after_reset, as_floats, store_output
from .common import carried, nth_tile, tile_count, wait_for_all
from .matmul import multiply, set_up, store_operand, wait_for_operand
from .sums import receive_sums, send_sums


@triton.jit
def _start_step(
    done: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tile: Tile,
    inputs: tl.tensor,
    sequences: Sequences,
    saved: Saved,
    gradients: Gradients,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The place after `done` steps of the pass, and what every phase may read there. Unused loads are compiled out."""
    done = tl.minimum(done, steps - 1)
    step = done if gradients.y is None else steps - 1 - done
    place = locate(tile, time_of(step, steps, tile, FORM), sequences, batch)
    if gradients.y is None:
        loaded, dy = load_each(gate_pointers(inputs, place.row, tile, 0, 0, FORM), place.active), ()
    else:
        loaded, _, dy, _ = fetch(tile, place, sequences, saved, gradients, FORM)
    return place, (loaded, dy)


@triton.jit
def _store(
    stored: tl.tuple,
    tile: Tile,
    place: Place,
    outputs: Outputs,
    saved: Saved,
    gradients: Gradients,
    PHASE: tl.constexpr,
) -> None:
    first, second = stored
    for k in tl.static_range(len(first)):
        if gradients.y is None:
            at = pointers(saved.floats, place.row, tile, PHASE.float_columns, PHASE)
        else:
            at = pointers(gradients.pre, place.row, tile, PHASE.all_slots, PHASE)
        tl.store(at + PHASE.first_columns[k] * PHASE.hidden, first[k], place.exists)
    if gradients.y is None:
        for k in tl.static_range(len(second)):
            store_output(outputs.y, second[k], tl.constexpr(PHASE.second_columns[k]), tile, place, PHASE)
    else:  # each sample has a row of totals, which starts as zeros
        totals = ()
        for k in tl.static_range(len(second)):
            start = pointers(gradients.vectors, tile.first, tile, PHASE.peepholes, PHASE)
            totals += (start + PHASE.second_columns[k] * PHASE.hidden,)
        before = load_each(totals, tile.inside)
        for k in tl.static_range(len(second)):
            tl.store(totals[k], before[k] + second[k], tile.inside)


@triton.jit
def _run_phase(
    done: tl.tensor,
    batch: tl.tensor,
    index: tl.tensor,
    tile: Tile,
    started: tl.tuple,
    given: tl.tuple,
    outputs: Outputs,
    saved: Saved,
    gradients: Gradients,
    scratch: tl.tensor,
    PHASES: tl.constexpr,
    N: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The last phase returns the new state."""
    PHASE: tl.constexpr = PHASES[N]
    place, read = started
    values, vectors, product, sums = given
    if gradients.y is None:
        results = PHASE.formula(PHASE, place.active, values, as_floats(read[0]), vectors, product, sums)
    else:
        results = PHASE.formula(PHASE, place.active, values, read[0], as_floats(read[1]), vectors, product, sums)
    operand, summed, handed = results[0], results[1], results[2]
    if PHASE.product >= 0:
        store_operand(operand, scratch, done, batch, tile, PHASE, PRODUCTS, PHASE.product)
        if gradients.y is None and saved.operand is not None:
            at = pointers(saved.operand, place.row, tile, len(PRODUCTS), PHASE) + PHASE.product * PHASE.hidden
            tl.store(at, tl.where(place.active, operand[0], 0.0), place.exists)
    if PHASE.summed > 0:
        send_sums(summed, done, batch, index, tile, scratch, PHASE, TILING)
    if N < len(PHASES) - 1:
        store_state(
            carried(scratch, done, batch, PHASE.first_handed, len(handed), PHASE), handed, tile, batch, None, PHASE
        )
    _store(results[3:], tile, place, outputs, saved, gradients, PHASE)
    return handed


@triton.jit
def _wait_and_run(
    done: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    waits: tl.tensor,
    inputs: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    last: tl.tuple,
    outputs: Outputs,
    saved: Saved,
    gradients: Gradients,
    scratch: tl.tensor,
    PHASES: tl.constexpr,
    N: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """A phase after the first, for all the block's tiles. Returns the new `waits`."""
    FORM: tl.constexpr = PHASES[0]
    SENDER: tl.constexpr = PHASES[N - 1]
    PHASE: tl.constexpr = PHASES[N]
    if SENDER.product >= 0:
        waits = wait_for_operand(scratch, waits, weights, done, batch, FORM, PRODUCTS, SENDER.product, TILING)
    elif SENDER.summed > 0:
        waits = wait_for_all(scratch, waits)
    else:
        tl.debug_barrier()  # enough: a block reads only its own tiles
    for index in tl.range(tl.program_id(0), tile_count(batch, FORM, TILING), tl.num_programs(0), num_stages=1):
        tile = nth_tile(index, sequences, steps, batch, FORM, TILING)
        started = _start_step(done, steps, batch, tile, inputs, sequences, saved, gradients, FORM)
        if N == len(PHASES) - 1:  # before any store, which no load could pass
            coming = _start_step(done + 1, steps, batch, tile, inputs, sequences, saved, gradients, FORM)
        vectors, product, sums = load_vectors(weights, tile.direction, tile.unit, FORM)[1], (), ()
        values = load_state(carried(scratch, done, batch, 0, PHASE.first_handed, FORM), tile, batch, None, FORM)
        if SENDER.summed > 0:
            sums = receive_sums(done, batch, tile, scratch, SENDER, TILING)
        if SENDER.product >= 0:
            product = multiply(scratch, weights, done, batch, index, tile, FORM, PRODUCTS, SENDER.product)
        given = (values, vectors, product, sums)
        state = _run_phase(
            done, batch, index, tile, started, given, outputs, saved, gradients, scratch, PHASES, N, PRODUCTS, TILING
        )
        if N == len(PHASES) - 1:
            if gradients.y is not None:
                state = after_reset(state, started[0], sequences, FORM)
            if done + 1 == steps:
                store_state(last, state, tile, batch, None, FORM)
            else:
                known = (
                    state if gradients.y is not None else after_reset(state, coming[0], sequences, FORM),
                    vectors,
                    (),
                    (),
                )
                _run_phase(
                    done + 1,
                    batch,
                    index,
                    tile,
                    coming,
                    known,
                    outputs,
                    saved,
                    gradients,
                    scratch,
                    PHASES,
                    0,
                    PRODUCTS,
                    TILING,
                )
    return waits


@triton.jit
def streamed_phases(
    steps: tl.int32,
    batch: tl.int32,
    inputs: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    first: tl.tuple,
    last: tl.tuple,
    outputs: Outputs,
    saved: Saved,
    gradients: Gradients,
    scratch: tl.tensor,
    PHASES: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """From the `first` states to the `last`. Backward, where there are `gradients`, those are the states' gradients."""
    FORM: tl.constexpr = PHASES[0]
    for n in tl.static_range(len(PRODUCTS)):
        set_up(scratch, weights, batch, FORM, PRODUCTS, n)
    tiles, waits = tile_count(batch, FORM, TILING), 0
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        own = nth_tile(index, sequences, steps, batch, FORM, TILING)
        opening = _start_step(0, steps, batch, own, inputs, sequences, saved, gradients, FORM)
        initial = load_state(first, own, batch, None, FORM)
        if gradients.y is None:
            initial = after_reset(initial, opening[0], sequences, FORM)
        known = (initial, load_vectors(weights, own.direction, own.unit, FORM)[1], (), ())
        _run_phase(
            0, batch, index, own, opening, known, outputs, saved, gradients, scratch, PHASES, 0, PRODUCTS, TILING
        )
    for done in tl.range(steps, num_stages=1):  # a pipelined loop would load a step's operand before the wait for it
        for n in tl.static_range(1, len(PHASES)):
            waits = _wait_and_run(
                done,
                steps,
                batch,
                waits,
                inputs,
                weights,
                sequences,
                last,
                outputs,
                saved,
                gradients,
                scratch,
                PHASES,
                n,
                PRODUCTS,
                TILING,
            )
