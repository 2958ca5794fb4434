"""A layer's whole forward pass in one launch, with the weights read from L2. The grid is (blocks, directions)."""

import triton
import triton.language as tl

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Input, Outputs, Saved
from ..step.dot import add_product, in_vectors
from ..step.forward import record, step_forward
from ..step.tiles import (
    Tile,
    gate_pointers,
    is_given,
    load_each,
    load_state,
    load_vectors,
    locate,
    of_direction,
    pointers,
    state_rows,
    store_state,
    time_of,
    zeros,
)
from .common import by_gate, carried, gate_lines, nth_tile, tile_count
from .matmul import multiply, set_up, store_operand, wait_for_operand
from .transfer import carry_in, carry_out


@triton.jit
def _gate_products(
    rows: tl.tensor, valid: tl.tensor, matrix: tl.tensor, width: tl.tensor, FORM: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """rows[samples, width] @ matrix[the block's units of a gate, width]^T, for each gate."""
    line, exists = gate_lines(tl.program_id(0), TILING.units, FORM.gates, FORM.hidden)
    total, right = tl.zeros((TILING.samples, line.shape[1]), tl.float32), matrix + line.to(tl.int64) * width
    return by_gate(add_product(total, rows, valid, 1, right, exists, 1, width, TILING.depth, FORM), FORM.gates)


@triton.jit
def single_step(
    batch: tl.int32,
    features: tl.int32,
    x: Input,
    weights: Weights,
    sequences: Sequences,
    initial: tl.tuple,
    final: tl.tuple,
    outputs: Outputs,
    saved: Saved,
    VECTOR: tl.constexpr,
    FORM: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Both matmuls and the update of a cell with one stage. Each block has one tile, and waits for no other."""
    features, x = in_vectors(features, x, VECTOR)
    tile = nth_tile(tl.program_id(0), sequences, 1, batch, FORM, TILING)
    place, valid = locate(tile, 0, sequences, batch), tile.length > 0
    vectors = load_vectors(weights, tile.direction, tile.unit, FORM)
    state = load_state(initial, tile, batch, sequences.order, FORM)
    rows, w_ih = x.at + (tile.first + tile.sample) * x.sample_stride, of_direction(weights.w_ih, tile.direction)
    from_input, from_state = _gate_products(rows, valid, w_ih, features, FORM, TILING), zeros(tile, FORM.gates)
    if is_given(initial[0]):
        operand = initial[0] + state_rows(tile, batch, sequences.order) * FORM.width
        w_hh = of_direction(weights.w_hh, tile.direction)
        from_state = _gate_products(operand, valid, w_hh, FORM.width, FORM, TILING)
    state, values = step_forward(from_input, from_state, vectors, state, place, sequences, FORM)
    store_state(final, state, tile, batch, sequences.order, FORM)
    record(values, tile, place, sequences, outputs, saved, FORM)


@triton.jit
def _run_stage(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    outputs: Outputs,
    saved: Saved,
    scratch: tl.tensor,
    STAGES: tl.constexpr,
    STAGE: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    FORM: tl.constexpr = STAGES[STAGE]
    turn = step * FORM.stages + FORM.stage
    before = carried(scratch, turn, batch, 0, FORM.states, FORM)
    after = carried(scratch, turn + 1, batch, 0, FORM.states, FORM)
    NEXT: tl.constexpr = (STAGE + 1) % len(PRODUCTS)
    for index in tl.range(tl.program_id(0), tile_count(batch, FORM, TILING), tl.num_programs(0), num_stages=1):
        tile = nth_tile(index, sequences, steps, batch, FORM, TILING)
        place = locate(tile, time_of(step, steps, tile, FORM), sequences, batch)
        vectors = load_vectors(weights, tile.direction, tile.unit, FORM)
        state = load_state(before, tile, batch, None, FORM)
        at = gate_pointers(projected, place.row, tile, FORM.all_gates, FORM.gates, FORM)
        from_input = load_each(at, place.active)
        from_state = multiply(scratch, weights, step, batch, index, tile, FORM, PRODUCTS, STAGE)
        state, values = step_forward(from_input, from_state, vectors, state, place, sequences, FORM)
        store_operand(state[:1], scratch, step + 1 if NEXT == 0 else step, batch, tile, FORM, PRODUCTS, NEXT)
        store_state(after, state, tile, batch, None, FORM)
        record(values, tile, place, sequences, outputs, saved, FORM)


@triton.jit
def _times_mask(
    outputs: tl.tuple, states: tl.tuple, tile: Tile, batch: tl.tensor, order: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """With a projection, recurrent dropout masks its result, with the first units of the cell's last state."""
    if FORM.projected and FORM.output > 0:
        mask = load_state(states[FORM.output + 1 :], tile, batch, order, FORM)[0]
        outputs = [output * mask for output in outputs]
    return outputs


@triton.jit
def _run_projection(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    outputs: Outputs,
    saved: Saved,
    scratch: tl.tensor,
    FORM: tl.constexpr,
    PROJECTION: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """The step's output is W_hr times the cell's first state."""
    for index in tl.range(tl.program_id(0), tile_count(batch, PROJECTION, TILING), tl.num_programs(0), num_stages=1):
        tile = nth_tile(index, sequences, steps, batch, PROJECTION, TILING)
        place = locate(tile, time_of(step, steps, tile, FORM), sequences, batch)
        before = load_state(carried(scratch, step, batch, FORM.states, 1, FORM), tile, batch, None, PROJECTION)[0]
        output = multiply(scratch, weights, step, batch, index, tile, FORM, PRODUCTS, FORM.stages)[0]
        after = (tl.where(place.active, output, before),)
        states = carried(scratch, (step + 1) * FORM.stages, batch, 0, FORM.states, FORM)
        masked = _times_mask((after[0], before), states, tile, batch, None, FORM)
        store_operand(masked[:1], scratch, step + 1, batch, tile, PROJECTION, PRODUCTS, 0)
        store_state(carried(scratch, step + 1, batch, FORM.states, 1, FORM), after, tile, batch, None, PROJECTION)
        tl.store(pointers(outputs.y, place.row, tile, 1, PROJECTION), tl.where(place.active, output, 0.0), place.exists)
        if saved.operand is not None:
            operand = tl.where(place.active & ~place.reset, masked[1], 0.0)
            tl.store(pointers(saved.operand, place.row, tile, 1, PROJECTION), operand, place.exists)


@triton.jit
def streamed_forward(
    steps: tl.int32,
    batch: tl.int32,
    projected: tl.tensor,
    weights: Weights,
    sequences: Sequences,
    initial: tl.tuple,
    final: tl.tuple,
    outputs: Outputs,
    saved: Saved,
    scratch: tl.tensor,
    STAGES: tl.constexpr,
    PROJECTION: tl.constexpr,
    PRODUCTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    FORM: tl.constexpr = STAGES[0]
    OPERAND: tl.constexpr = PROJECTION if FORM.projected else FORM
    for k in tl.static_range(len(PRODUCTS)):
        set_up(scratch, weights, batch, FORM, PRODUCTS, k)
    carry_in(initial, scratch, sequences, steps, batch, FORM, PROJECTION, TILING)
    for index in range(tl.program_id(0), tile_count(batch, OPERAND, TILING), tl.num_programs(0)):
        tile = nth_tile(index, sequences, steps, batch, OPERAND, TILING)
        first = load_state(initial[:1], tile, batch, sequences.order, OPERAND)
        first = _times_mask(first, initial, tile, batch, sequences.order, FORM)
        store_operand(first, scratch, 0, batch, tile, OPERAND, PRODUCTS, 0)
    waits = 0
    for step in tl.range(steps, num_stages=1):  # a pipelined loop would load a step's operand before the wait for it
        for k in tl.static_range(len(PRODUCTS)):
            waits = wait_for_operand(scratch, waits, weights, step, batch, FORM, PRODUCTS, k, TILING)
            if k < FORM.stages:
                _run_stage(
                    step,
                    steps,
                    batch,
                    projected,
                    weights,
                    sequences,
                    outputs,
                    saved,
                    scratch,
                    STAGES,
                    k,
                    PRODUCTS,
                    TILING,
                )
            else:
                _run_projection(
                    step, steps, batch, weights, sequences, outputs, saved, scratch, FORM, PROJECTION, PRODUCTS, TILING
                )
    last = carried(scratch, steps * FORM.stages, batch, 0, len(final), FORM)
    if FORM.projected:
        carry_out(final[1:], last[1:], sequences, steps, batch, FORM, TILING)
        output = carried(scratch, steps, batch, FORM.states, 1, FORM)
        carry_out(final[:1], output, sequences, steps, batch, PROJECTION, TILING)
    else:
        carry_out(final, last, sequences, steps, batch, FORM, TILING)
