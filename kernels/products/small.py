"""A small call's products: one launch before the time loop, and one for all the gradients after it.

A block takes one tile, so the grid must cover the job with the most. Both launches also clear the next time loop's
scratch. A tile has 32 rows, or a partial sum for each warp: either keeps `tl.dot` on `mma.sync`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Input, Saved
from ..step.arguments import Gradients
from ..step.dot import add_product, depth_indices, dot, in_vectors, input_rows
from ..step.tiles import is_given, of_direction

SUMMED_ROWS, SUMMED_COLUMNS = tl.constexpr(64), tl.constexpr(32)  # of the partial sums, at once
CLEARED_AT_ONCE = tl.constexpr(2048)


class Clearing(NamedTuple):
    scratch: Any
    words: Any  # a multiple of four
    bits: Any  # that each word gets: zeros, or a wavefront's blanks


@triton.jit
def _clear(clearing: Clearing) -> None:
    at, words = clearing.scratch.to(tl.pointer_type(tl.int32)), clearing.words
    for start in range(tl.program_id(0) * CLEARED_AT_ONCE, words, tl.num_programs(0) * CLEARED_AT_ONCE):
        word = start // 4 * 4 + tl.arange(0, CLEARED_AT_ONCE)
        tl.store(at + word, clearing.bits, word < words // 4 * 4)


@triton.jit
def _tile_count(height: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (height + TILE.rows - 1) // TILE.rows * ((width + TILE.columns - 1) // TILE.columns)


@triton.jit
def _nth_tile(index: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Its rows, its columns, and a total of zeros."""
    across = (width + TILE.columns - 1) // TILE.columns
    row = index // across * TILE.rows + tl.arange(0, TILE.rows)
    column = index % across * TILE.columns + tl.arange(0, TILE.columns)
    if TILE.splits > 1:
        total = tl.zeros((TILE.splits, TILE.rows, TILE.columns), tl.float32)
    else:
        total = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    return row.to(tl.int64)[:, None], column[None, :], total


@triton.jit
def _add_shares(total: tl.tensor) -> tl.tensor:
    """The four warps' partial sums. `tl.sum` would shuffle each value, and leave every warp with the whole tile."""
    even, odd = tl.split(tl.reshape(tl.permute(total, (1, 2, 0)), (total.shape[1], total.shape[2], 2, 2)))
    first, second = tl.split(even + odd)
    return first + second


@triton.jit
def project_input(
    rows: tl.int32,
    batch: tl.int32,
    features: tl.int32,
    x: Input,
    weights: Weights,
    projected: tl.tensor,
    clearing: Clearing,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """x @ W_ih^T. The time loops add the biases. The grid's second axis is the direction."""
    SIZE: tl.constexpr = FORM.all_gates * FORM.hidden
    features, x = in_vectors(features, x, VECTOR)
    direction = tl.program_id(1)
    if direction == 0:
        _clear(clearing)
    if tl.program_id(0) < _tile_count(rows, SIZE, TILE):
        row, column, total = _nth_tile(tl.program_id(0), SIZE, TILE)
        left = input_rows(x, row.to(tl.int32), batch)
        right = of_direction(weights.w_ih, direction) + column.to(tl.int64) * features
        total = add_product(total, left, row < rows, 1, right, column < SIZE, 1, features, TILE.piece, FORM)
        at = projected + (row * FORM.directions + direction) * SIZE + column
        tl.store(at, total, (row < rows) & (column < SIZE))


@triton.jit
def _input_gradient(
    rows: tl.tensor,
    features: tl.tensor,
    d_pre: tl.tensor,
    weights: Weights,
    dx: tl.tensor,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """d_pre @ W_ih, summed over the directions."""
    if tl.program_id(0) < _tile_count(rows, features, TILE):
        row, column, total = _nth_tile(tl.program_id(0), features, TILE)
        for direction in range(FORM.directions):
            left = d_pre + (row * FORM.directions + direction) * (FORM.all_slots * FORM.hidden)
            right = of_direction(weights.w_ih, direction) + column
            depth: tl.constexpr = FORM.all_gates * FORM.hidden
            total = add_product(total, left, row < rows, 1, right, column < features, features, depth, TILE.piece, FORM)
        tl.store(dx + row * features + column, _add_shares(total), (row < rows) & (column < features))


@triton.jit
def _input_weight_gradient(
    rows: tl.tensor,
    batch: tl.tensor,
    features: tl.tensor,
    x: Input,
    sequences: Sequences,
    d_pre: tl.tensor,
    d_w_ih: tl.tensor,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """d_pre^T @ x. Padding in x may hold NaN, so it is not read."""
    HEIGHT: tl.constexpr = FORM.all_gates * FORM.hidden
    STRIDE: tl.constexpr = FORM.directions * FORM.all_slots * FORM.hidden
    onward = TILE.piece // batch * x.step_stride + TILE.piece % batch * x.sample_stride
    if tl.program_id(0) < _tile_count(HEIGHT, features, TILE):
        unit, column, total = _nth_tile(tl.program_id(0), features, TILE)
        k = depth_indices(total, TILE.piece)
        left, sample, right = d_pre + unit + k[:, None, :] * STRIDE, k % batch, input_rows(x, k, batch)
        for start in range(0, rows, TILE.piece):
            counts = k < rows - start
            gradient = tl.load(left, (unit < HEIGHT) & counts[:, None, :], 0.0)
            if sequences.lengths is not None:
                counts &= (start + k) // batch < tl.load(sequences.lengths + sample)
            given = tl.load(right[:, :, None] + column, counts[:, :, None] & (column < features), 0.0)
            total = dot(gradient, given, total, FORM)
            # Counting on takes a fraction of the instructions that dividing each row by the batch would.
            left, sample = left + TILE.piece * STRIDE, sample + TILE.piece % batch
            right += tl.where(sample < batch, onward, onward + x.step_stride - batch * x.sample_stride)
            sample = tl.where(sample < batch, sample, sample - batch)
        tl.store(d_w_ih + unit * features + column, _add_shares(total), (unit < HEIGHT) & (column < features))


@triton.jit
def _recurrent_weight_gradient(
    rows: tl.tensor,
    batch: tl.tensor,
    direction: tl.tensor,
    initial: tl.tensor,
    y: tl.tensor,
    saved: Saved,
    d_pre: tl.tensor,
    d_w_hh: tl.tensor,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """d_pre^T @ each step's operand. A tile stays within one gate, since the gates' operands may differ."""
    FORM: tl.constexpr = STAGES[0]
    STRIDE: tl.constexpr = FORM.directions * FORM.all_slots * FORM.hidden
    OUTPUT: tl.constexpr = FORM.directions * FORM.width
    tiles = _tile_count(FORM.hidden, FORM.width, TILE)
    if tl.program_id(0) < FORM.all_gates * tiles:
        unit, column, total = _nth_tile(tl.program_id(0) % tiles, FORM.width, TILE)
        gate, is_unit, is_column = tl.program_id(0) // tiles, unit < FORM.hidden, column < FORM.width
        left = d_pre + tl.where(gate == FORM.all_gates - 1, FORM.all_slots - 1, gate) * FORM.hidden + unit
        if saved.operand is not None:
            operand = direction * FORM.stages
            for k in tl.static_range(1, FORM.stages):
                operand += (gate >= STAGES[k].first_gate).to(tl.int32)
            right = saved.operand + operand * FORM.width + column
            total = add_product(
                total, left, is_unit, STRIDE, right, is_column, FORM.stages * OUTPUT, rows, TILE.piece, FORM
            )
        else:  # the output of the step before, and for the first step the initial state
            step_rows, others = batch.to(tl.int64), rows - batch
            if y is not None:
                later = left + (1 - direction) * step_rows * STRIDE
                right = y + direction * (step_rows * OUTPUT + FORM.width) + column
                total = add_product(total, later, is_unit, STRIDE, right, is_column, OUTPUT, others, TILE.piece, FORM)
            first, count = left + direction * others.to(tl.int64) * STRIDE, tl.where(is_given(initial), batch, 0)
            right = initial + direction * step_rows * FORM.width + column
            total = add_product(total, first, is_unit, STRIDE, right, is_column, FORM.width, count, TILE.piece, FORM)
        tl.store(d_w_hh + (gate * FORM.hidden + unit) * FORM.width + column, _add_shares(total), is_unit & is_column)


@triton.jit
def _projection_weight_gradient(
    rows: tl.tensor,
    direction: tl.tensor,
    saved: Saved,
    gradients: Gradients,
    d_w_hr: tl.tensor,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    if tl.program_id(0) < _tile_count(FORM.width, FORM.hidden, TILE):
        unit, column, total = _nth_tile(tl.program_id(0), FORM.hidden, TILE)
        left, is_unit = gradients.projection + direction * FORM.width + unit, unit < FORM.width
        right, is_column = saved.unprojected + direction * FORM.hidden + column, column < FORM.hidden
        strides: tl.constexpr = (FORM.directions * FORM.width, FORM.directions * FORM.hidden)
        total = add_product(total, left, is_unit, strides[0], right, is_column, strides[1], rows, TILE.piece, FORM)
        tl.store(d_w_hr + unit * FORM.hidden + column, _add_shares(total), is_unit & is_column)


@triton.jit
def _vector_gradient(
    partial_rows: tl.tensor, partials: tl.tensor, target: tl.tensor, SIZE: tl.constexpr, FORM: tl.constexpr
) -> None:
    """Adds up the time loop's partial sums."""
    STRIDE: tl.constexpr = FORM.directions * (2 * FORM.all_gates + FORM.peepholes) * FORM.hidden
    for first in tl.range(tl.program_id(0) * SUMMED_COLUMNS, SIZE, tl.num_programs(0) * SUMMED_COLUMNS, num_stages=1):
        column, total = first + tl.arange(0, SUMMED_COLUMNS), tl.zeros((SUMMED_ROWS, SUMMED_COLUMNS), tl.float32)
        for start in range(0, partial_rows, SUMMED_ROWS):
            row = (start + tl.arange(0, SUMMED_ROWS)).to(tl.int64)[:, None]
            total += tl.load(
                partials + row * STRIDE + column[None, :], (row < partial_rows) & (column[None, :] < SIZE), 0.0
            )
        tl.store(target + column, tl.sum(total, 0), column < SIZE)


@triton.jit
def _vector_gradients(
    partial_rows: tl.tensor, direction: tl.tensor, partials: tl.tensor, d_weights: Weights, FORM: tl.constexpr
) -> None:
    BIAS: tl.constexpr = FORM.all_gates * FORM.hidden
    partials += direction * (2 * BIAS + FORM.peepholes * FORM.hidden)
    if d_weights.b_ih is not None:
        _vector_gradient(partial_rows, partials, of_direction(d_weights.b_ih, direction), BIAS, FORM)
        _vector_gradient(partial_rows, partials + BIAS, of_direction(d_weights.b_hh, direction), BIAS, FORM)
    if d_weights.peephole is not None:
        target = of_direction(d_weights.peephole, direction)
        _vector_gradient(partial_rows, partials + 2 * BIAS, target, FORM.peepholes * FORM.hidden, FORM)


JOBS = 4  # of `parameter_gradients`: W_ih; W_hh; x and the scratch; W_hr and the vectors


@triton.jit
def parameter_gradients(
    rows: tl.int32,
    batch: tl.int32,
    partial_rows: tl.int32,
    features: tl.int32,
    x: Input,
    weights: Weights,
    sequences: Sequences,
    initial: tl.tensor,
    y: tl.tensor,
    saved: Saved,
    gradients: Gradients,
    d_weights: Weights,
    dx: tl.tensor,
    clearing: Clearing,
    VECTOR: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradients of the weights and of x, unless they are null. With no rows, it leaves the matrices alone.

    The grid's second axis is the job and the direction, with the longest jobs first.
    """
    FORM: tl.constexpr = STAGES[0]
    features, x = in_vectors(features, x, VECTOR)
    job, direction = tl.program_id(1) // FORM.directions, tl.program_id(1) % FORM.directions
    d_pre = gradients.pre + direction * (FORM.all_slots * FORM.hidden)
    has_matrices = (rows > 0) & is_given(d_weights.w_ih[0])
    if (job == 0) & has_matrices:
        _input_weight_gradient(
            rows, batch, features, x, sequences, d_pre, of_direction(d_weights.w_ih, direction), TILE, FORM
        )
    if (job == 1) & has_matrices:
        d_w_hh = of_direction(d_weights.w_hh, direction)
        _recurrent_weight_gradient(rows, batch, direction, initial, y, saved, d_pre, d_w_hh, TILE, STAGES)
    if (job == 2) & (direction == 0):
        if is_given(dx):
            _input_gradient(rows, features, gradients.pre, weights, dx, TILE, FORM)
        _clear(clearing)
    if job == 3:
        if FORM.projected:
            if has_matrices:
                d_w_hr = of_direction(d_weights.w_hr, direction)
                _projection_weight_gradient(rows, direction, saved, gradients, d_w_hr, TILE, FORM)
        if gradients.vectors is not None:
            if is_given(gradients.vectors):
                _vector_gradients(partial_rows, direction, gradients.vectors, d_weights, FORM)
