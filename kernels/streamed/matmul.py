"""The matrix products within a step. The Nth of PRODUCTS has the fields of `plan.Product` and of `layout.Areas`.

Both sides of a product are used many times, so each is stored once as the tensor cores take it: converted, with the
depth adjacent in memory, and aligned whatever the layer's width. The weights are copied when the pass starts, and the
operand is stored by the stage that computes it. The loop along the depth then only loads and multiplies.
"""

import triton
import triton.language as tl

from ...definitions.cell import Weights
from ..step.dot import as_parts, dot_parts
from ..step.tiles import Tile, load_each, of_direction
from .common import COUNTER_WORDS, by_gate, gate_lines, wait_for_all

COPIED_LINES, COPIED_DEPTH = tl.constexpr(32), tl.constexpr(64)


@triton.jit
def _area(scratch: tl.tensor, batch: tl.tensor, AT: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return scratch + FORM.directions * COUNTER_WORDS + batch.to(tl.int64) * AT


@triton.jit
def _operand_lines(
    scratch: tl.tensor, step: tl.tensor, batch: tl.tensor, sample: tl.tensor, FORM: tl.constexpr, PRODUCT: tl.constexpr
) -> tl.tensor:
    """Into [sides, directions, batch, parts, pitch]."""
    first = ((step & (PRODUCT.sides - 1)) * FORM.directions + tl.program_id(1)) * batch.to(tl.int64)
    start = _area(scratch, batch, PRODUCT.operand_at, FORM).to(tl.pointer_type(FORM.dtype))
    return start + (first + sample) * (PRODUCT.parts * PRODUCT.pitch)


@triton.jit
def _copied_lines(
    scratch: tl.tensor, batch: tl.tensor, line: tl.tensor, FORM: tl.constexpr, PRODUCT: tl.constexpr
) -> tl.tensor:
    """Into [directions, gates * width, parts, pitch]."""
    start = (_area(scratch, batch, PRODUCT.copies_at, FORM) + PRODUCT.copy_at).to(tl.pointer_type(FORM.dtype))
    start += tl.program_id(1).to(tl.int64) * (PRODUCT.gates * PRODUCT.width * PRODUCT.parts * PRODUCT.pitch)
    return start + line.to(tl.int64) * (PRODUCT.parts * PRODUCT.pitch)


@triton.jit
def _partial_sums(
    scratch: tl.tensor,
    batch: tl.tensor,
    sample: tl.tensor,
    column: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """Into [directions, batch, splits, width]."""
    line = tl.program_id(1) * batch.to(tl.int64) + sample
    return _area(scratch, batch, PRODUCT.partials_at, FORM) + line * (PRODUCT.splits * PRODUCT.width) + column


@triton.jit
def _weight_parts(
    weights: Weights, line: tl.tensor, k: tl.tensor, mask: tl.tensor, FORM: tl.constexpr, PRODUCT: tl.constexpr
) -> tl.tuple:
    """From the caller's own matrix. A line is what one column of the result is summed from."""
    matrix = of_direction(weights.w_hr if PRODUCT.of_projection else weights.w_hh, tl.program_id(1))
    if PRODUCT.transposed:
        at = matrix + (PRODUCT.first_row + k).to(tl.int64) * PRODUCT.width + line
    else:
        at = matrix + (PRODUCT.first_row + line).to(tl.int64) * PRODUCT.depth + k
    return as_parts(tl.load(at, mask & (k < PRODUCT.depth), 0.0), FORM)


@triton.jit
def _load_parts(at: tl.tensor, mask: tl.tensor, PRODUCT: tl.constexpr) -> tl.tuple:
    return load_each((at, at + PRODUCT.pitch)[: PRODUCT.parts], mask)


@triton.jit
def _store_parts(at: tl.tensor, parts: tl.tuple, mask: tl.tensor, PRODUCT: tl.constexpr) -> None:
    for part in tl.static_range(PRODUCT.parts):
        tl.store(at + part * PRODUCT.pitch, parts[part], mask)


@triton.jit
def set_up(
    scratch: tl.tensor, weights: Weights, batch: tl.tensor, FORM: tl.constexpr, PRODUCTS: tl.constexpr, N: tl.constexpr
) -> None:
    """Copies the weights and pads the operand. The blocks share the work, so they must wait before they multiply."""
    PRODUCT: tl.constexpr = PRODUCTS[N]
    if PRODUCT.copied:
        LINES: tl.constexpr = PRODUCT.gates * PRODUCT.width
        ACROSS: tl.constexpr = (PRODUCT.pitch + COPIED_DEPTH - 1) // COPIED_DEPTH
        for index in range(tl.program_id(0), (LINES + COPIED_LINES - 1) // COPIED_LINES * ACROSS, tl.num_programs(0)):
            line = index // ACROSS * COPIED_LINES + tl.arange(0, COPIED_LINES)[:, None]
            k = index % ACROSS * COPIED_DEPTH + tl.arange(0, COPIED_DEPTH)[None, :]
            parts = _weight_parts(weights, line, k, line < LINES, FORM, PRODUCT)
            at = _copied_lines(scratch, batch, line, FORM, PRODUCT) + k
            _store_parts(at, parts, (line < LINES) & (k < PRODUCT.pitch), PRODUCT)
    if PRODUCT.pitch > PRODUCT.depth:
        for first in range(tl.program_id(0) * 16, batch, tl.num_programs(0) * 16):
            sample, padding = first + tl.arange(0, 16)[:, None], PRODUCT.depth + tl.arange(0, 16)[None, :]
            for side in tl.static_range(PRODUCT.sides):
                ends = _operand_lines(scratch, side, batch, sample, FORM, PRODUCT) + padding
                _store_parts(ends, (0.0, 0.0), (sample < batch) & (padding < PRODUCT.pitch), PRODUCT)


@triton.jit
def store_operand(
    values: tl.tuple,
    scratch: tl.tensor,
    step: tl.tensor,
    batch: tl.tensor,
    tile: Tile,
    FORM: tl.constexpr,
    PRODUCTS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """For the product that `step` will take. The values lie end to end, FORM.hidden apart."""
    PRODUCT: tl.constexpr = PRODUCTS[N]
    at = _operand_lines(scratch, step, batch, tile.first + tile.sample, FORM, PRODUCT) + tile.unit
    for k in tl.static_range(len(values)):
        _store_parts(at + k * FORM.hidden, as_parts(values[k], FORM), tile.inside, PRODUCT)


@triton.jit
def _sum_along_depth(
    scratch: tl.tensor,
    weights: Weights,
    step: tl.tensor,
    batch: tl.tensor,
    sample: tl.tensor,
    index: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    FORM: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """For the tile with that index. `start` and `end` are multiples of 16."""
    line, exists = gate_lines(index, PRODUCT.columns, PRODUCT.gates, PRODUCT.width)
    k, total = tl.arange(0, PRODUCT.piece), tl.zeros((sample.shape[0], line.shape[1]), tl.float32)
    left = _operand_lines(scratch, step, batch, sample, FORM, PRODUCT) + k[None, :]
    for piece in tl.range(start, end, PRODUCT.piece, num_stages=PRODUCT.stages):
        first = tl.multiple_of(piece, 16)
        within = first + k < end
        operand, mask = _load_parts(left + first, (sample < batch) & within[None, :], PRODUCT), exists & within[:, None]
        if PRODUCT.copied:
            right = _load_parts(_copied_lines(scratch, batch, line, FORM, PRODUCT) + k[:, None] + first, mask, PRODUCT)
        else:
            right = _weight_parts(weights, line, first + k[:, None], mask, FORM, PRODUCT)
        total = dot_parts(operand, right, total)
    return total


@triton.jit
def wait_for_operand(
    scratch: tl.tensor,
    waits: tl.tensor,
    weights: Weights,
    step: tl.tensor,
    batch: tl.tensor,
    FORM: tl.constexpr,
    PRODUCTS: tl.constexpr,
    N: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Every block calls this before any calls `multiply`. A split product is computed here. Returns the new `waits`."""
    PRODUCT: tl.constexpr = PRODUCTS[N]
    waits = wait_for_all(scratch, waits)
    if PRODUCT.splits > 1:
        ACROSS: tl.constexpr = (PRODUCT.width + PRODUCT.columns - 1) // PRODUCT.columns
        jobs = tl.cdiv(batch, TILING.samples) * (ACROSS * PRODUCT.splits)
        for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), num_stages=1):
            split, index = job % PRODUCT.splits, job // PRODUCT.splits
            sample = (index // ACROSS * TILING.samples).to(tl.int64) + tl.arange(0, TILING.samples)[:, None]
            column = index % ACROSS * PRODUCT.columns + tl.arange(0, PRODUCT.columns)[None, :]
            start = split * PRODUCT.share
            end = tl.minimum(start + PRODUCT.share, PRODUCT.pitch)
            total = _sum_along_depth(scratch, weights, step, batch, sample, index, start, end, FORM, PRODUCT)
            at = _partial_sums(scratch, batch, sample, column, FORM, PRODUCT) + split * PRODUCT.width
            tl.store(at, total, (sample < batch) & (column < PRODUCT.width))
        waits = wait_for_all(scratch, waits)
    return waits


@triton.jit
def multiply(
    scratch: tl.tensor,
    weights: Weights,
    step: tl.tensor,
    batch: tl.tensor,
    index: tl.tensor,
    tile: Tile,
    FORM: tl.constexpr,
    PRODUCTS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """The tile's part of the product, for each gate. Partial sums are added in a fixed order, so results repeat."""
    PRODUCT: tl.constexpr = PRODUCTS[N]
    sample = tile.first + tile.sample
    if PRODUCT.splits == 1:
        total = _sum_along_depth(scratch, weights, step, batch, sample, index, 0, PRODUCT.pitch, FORM, PRODUCT)
    if PRODUCT.gates == 1:
        at = _partial_sums(scratch, batch, sample, tile.unit, FORM, PRODUCT)
        if PRODUCT.splits == 1:
            # Or Triton does the whole update in the dot's layout, and moves all else through shared memory to match.
            tl.store(at, total, tile.inside)
            tl.debug_barrier()
        total = tl.load(at, tile.inside, 0.0)
        for split in tl.static_range(1, PRODUCT.splits):
            total += tl.load(at + split * PRODUCT.width, tile.inside, 0.0)
    return by_gate(total, PRODUCT.gates)
