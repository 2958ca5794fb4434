"""A narrow layer's whole backward pass through time in one launch, with W_hh in registers.

A warp holds the same rows of W_hh as in the forward pass, transposed. A step is

    own dh -> cell gradient -> W_hh[own rows]^T @ own d_pre -> shared memory -> barrier -> sum over warps -> own dh

so d_pre never leaves its thread. Where a sample has several columns, each holds some of the warp's units and zeros
for the others, and their results add up. In float32 each column has a scale of its own.

A buffer is [writing warp, reading warp, rows, 16 units] in float32. A row is a sample's, but two samples have two each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....call import Sequences
from ....definitions.cell import Weights
from ...buffers import Saved
from ...step.arguments import Gradients
from ...step.backward import (
    add_to,
    fetch,
    step_backward,
    store_pre_gradients,
    store_vector_gradients,
)
from ...step.tiles import (
    Tile,
    add_each,
    keep_where,
    load_state,
    load_vectors,
    locate,
    of_direction,
    recurrent_slots,
    store_state,
    zeros,
)
from ...triton_internals import barrier
from .. import shared_memory
from ..common import indices, largest_bits, neighbours, operand_type, scales
from ..reading_ahead import await_gradient, prefetch_saved, set_aside, start_fetch, take_up
from .layouts import (
    backward_layout,
    for_result_columns,
    in_layout,
    mma_layout,
    one_of_each_pair,
    right_layout,
)
from .schedule import look_ahead, own_tile, place_of, places_ahead
from .weights import hold_weights


@gluon.constexpr_function
def _rows(samples: int) -> int:
    return max(samples, 4)


@gluon.constexpr_function
def _message_bytes(samples: int) -> int:
    """From one warp to another."""
    return _rows(samples) * 16 * 4


@gluon.jit
def _within_message(row: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """Lanes that write at once hold eight units of four rows, which this spreads over all the banks.

    Lanes that read at once hold two neighbouring rows, which it only shuffles.
    """
    return ((16 * row + unit) ^ (row // 2 * 8)) * 4


@gluon.jit
def _by_column(values: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """From [samples, units] to [warps, 8 columns, 4 lanes, a thread's units]."""
    warps: gl.constexpr = TILING.warps
    if TILING.samples == 2:
        found = values.reshape(2, warps, 4, 2, 2).permute(1, 0, 4, 3, 2)
    else:
        found = values.reshape(TILING.samples, warps, 4, 8 // TILING.samples, TILING.samples // 2)
        found = found.permute(1, 0, 3, 2, 4)
    return found.reshape(warps, 8, 4, TILING.samples // 2)


@gluon.jit
def _as_right_operand(own: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """From `_by_column`'s shape to [warps, 16, 8], with each of a thread's values at all the depths it might have."""
    if TILING.samples == 2:
        own = own.reshape(TILING.warps, 8, 4)
        own = gl.join(own, own)
    if TILING.samples < 8:
        own = gl.join(own, own).permute(0, 1, 2, 4, 3)
    by_depth = own.reshape(TILING.warps, 8, 4, 2, 2).permute(0, 3, 2, 4, 1).reshape(TILING.warps, 16, 8)
    return in_layout(by_depth, right_layout(TILING.warps))


@gluon.jit
def _round(d_pre: gl.tuple, tile: Tile, FORM: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Each gate's right operand, and in float32 the factor that unscales each column of the result."""
    d_pre, unscale = [_by_column(each, TILING) for each in d_pre], 1.0
    if FORM.dtype == gl.float32:
        scale, unscale = scales(gl.max(gl.max(largest_bits(d_pre), 3), 2))
        d_pre = [each * scale[:, :, None][:, :, :, None] for each in d_pre]
        unscale = for_result_columns(unscale)
    operands = [_as_right_operand(each, TILING).to(operand_type(FORM.dtype)) for each in d_pre]
    if TILING.samples < 8:
        depth = indices(16, 8, gl.SliceLayout(0, right_layout(TILING.warps)))[0][None, :, :]
        unit = _as_right_operand(_by_column(gl.broadcast(tile.unit, tile.inside)[0], TILING), TILING)
        own = gl.where(unit % 4 == depth // 8 * 2 + depth % 2, -1, 0).to(gl.int16)
        operands = [  # two values at a time, where `gl.where` would take them apart
            gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [each, own], each.dtype, True, 2)
            for each in operands
        ]
    return operands, unscale


@gluon.jit
def _by_row(product: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """From [warps, 16, 8] to [warps, rows, 16 units]. A thread adds its two columns, if they are of one sample."""
    columns = product.reshape(TILING.warps, 2, 8, 4, 2).permute(0, 3, 2, 1, 4)
    if TILING.samples == 8:
        found = columns.permute(0, 1, 4, 2, 3).reshape(TILING.warps, 8, 16)
    else:
        even, odd = gl.split(columns)
        found = (even + odd).reshape(TILING.warps, 4, 16)
    return in_layout(found, _message_layout(TILING.samples, TILING.warps))


@gluon.constexpr_function
def _message_layout(samples: int, warps: int) -> gl.DistributedLinearLayout:
    """That of `_by_row`'s result, with a pair of units in a thread's first two registers."""
    registers, lanes = ([[0, 0, 1], [0, 1, 0]], [2, 4]) if samples == 8 else ([[0, 0, 1]], [1, 2])
    lane_bases = [[0, row, 0] for row in lanes] + [[0, 0, unit] for unit in (2, 4, 8)]
    warp_bases = [[warp, 0, 0] for warp in (1, 2, 4) if warp < warps]
    return gl.DistributedLinearLayout(registers, lane_bases, warp_bases, [], [warps, _rows(samples), 16])


@gluon.jit
def _multiply_and_send(
    d_pre: gl.tuple,
    held: gl.tuple,
    w_unscale: gl.tensor,
    buffer: gl.tensor,
    tile: Tile,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    MESSAGE: gl.constexpr = _message_bytes(TILING.samples)
    layout: gl.constexpr = _message_layout(TILING.samples, TILING.warps)
    warp = gl.arange(0, TILING.warps, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    row, unit = indices(_rows(TILING.samples), 16, gl.SliceLayout(0, layout))
    at = buffer + (warp * (TILING.warps * MESSAGE) + _within_message(row, unit)[None, :, :])
    operands, unscale = _round(d_pre, tile, FORM, TILING)
    for reader in gl.static_range(len(held[0])):
        product = gl.zeros((TILING.warps, 16, 8), gl.float32, mma_layout(TILING.warps))
        for gate in gl.static_range(FORM.gates):
            product = mma_v2(held[gate][reader], operands[gate], product)
        if FORM.dtype == gl.float32:
            product *= unscale * w_unscale
        shared_memory.store(at, reader * MESSAGE, _by_row(product, TILING), 2)


@gluon.jit
def _receive(buffer: gl.tensor, FORM: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    """The recurrent part of dh: the sum of a message from each warp that has any units."""
    MESSAGE: gl.constexpr = _message_bytes(TILING.samples)
    WRITERS: gl.constexpr = (FORM.hidden + 15) // 16
    layout: gl.constexpr = backward_layout(_rows(TILING.samples), TILING.units)
    row, unit = indices(_rows(TILING.samples), TILING.units, layout)
    reader = gl.minimum(unit // 16, WRITERS - 1)  # nobody writes to a warp that is all padding
    at = buffer + (reader * MESSAGE + _within_message(row, unit % 16))
    total = shared_memory.load_floats(at, 0, neighbours(layout))
    for writer in gl.static_range(1, WRITERS):
        total += shared_memory.load_floats(at, writer * TILING.warps * MESSAGE, neighbours(layout))
    if TILING.samples == 2:
        rows = total.reshape(2, 2, TILING.units)
        twice = gl.broadcast(gl.sum(rows, 1)[:, None, :], rows)[0].reshape(4, TILING.units)
        total = one_of_each_pair(in_layout(twice, backward_layout(4, TILING.units)), backward_layout(2, TILING.units))
    return total


@gluon.jit
def _load_biases(at: gl.tensor, COUNT: gl.constexpr, STRIDE: gl.constexpr) -> gl.tuple:
    biases = ()
    for k in gl.static_range(COUNT):
        biases += (shared_memory.load_floats(at, k * STRIDE, 4),)
    return biases


@gluon.jit
def resident_backward(
    steps: gl.int32,
    batch: gl.int32,
    weights: Weights,
    sequences: Sequences,
    d_final: gl.tuple,
    d_initial: gl.tuple,
    saved: Saved,
    gradients: Gradients,
    mailboxes: None,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """The grid is that of `resident_forward`."""
    BUFFER: gl.constexpr = TILING.warps * TILING.warps * _message_bytes(TILING.samples)
    BIAS: gl.constexpr = 4 * TILING.units  # bytes
    # The largest tile leaves no registers for the biases, so each step reads them from shared memory.
    PARKS_BIAS: gl.constexpr = TILING.samples == 8 and TILING.warps == 8
    tile, needed = own_tile(backward_layout(TILING.samples, TILING.units), sequences, steps, batch, FORM, TILING)
    held, w_unscale = hold_weights(of_direction(weights.w_hh, tile.direction), True, FORM, TILING)
    # Its product with a column's factor, which is at least 2^-126, must be a float32. The rest waits for the sum.
    early_unscale = gl.minimum(gl.maximum(w_unscale, 2.0**-23), 1.0)
    late_unscale = w_unscale / early_unscale
    bias, peep = load_vectors(weights, tile.direction, tile.unit, FORM)
    d_state = load_state(d_final, tile, batch, sequences.order, FORM)
    totals = zeros(tile, FORM.slots + FORM.peepholes)  # of the vectors' gradients, over all steps
    place = place_of(needed - 1, needed, tile, sequences, batch, FORM)
    first = fetch(tile, place, sequences, saved, gradients, FORM)
    waiting = await_gradient([set_aside(each) for each in first], tile, place, sequences, gradients, FORM, TILING)

    SUMS: gl.constexpr = 4 * FORM.exchanged * TILING.samples * TILING.warps
    allocations, written, free = shared_memory.reserve(BUFFER, len(bias) * BIAS * PARKS_BIAS, SUMS)
    bias_at = free + BUFFER + 4 * tile.unit
    for k in gl.static_range(len(bias) * PARKS_BIAS):
        shared_memory.store(bias_at, k * BIAS, bias[k], 4)
    known = places_ahead(place, needed - 1, -1, needed, tile, sequences, batch, FORM, TILING)
    for done in range(needed):
        step = needed - 1 - done
        coming, soon, known = look_ahead(known, place, step, -1, needed, tile, sequences, batch, FORM, TILING)
        dh = _receive(written, FORM, TILING)
        if TILING.ahead > 0 and TILING.samples < 8:  # with eight, a step itself outlasts a read from HBM
            prefetch_saved(tile, soon, sequences, saved, gradients, FORM)
        d_state = add_to(d_state, 0, gl.where(done > 0, dh, 0.0) * late_unscale)  # at first nothing was written
        fetched = [take_up(waiting[k], first[k]) for k in (0, 1, 2, 3)]
        if TILING.samples == 2:  # there is room for two steps' values, and a step may be no longer than a load
            waiting = start_fetch(tile, coming, sequences, saved, gradients, FORM)
        vectors = (_load_biases(bias_at, len(bias), BIAS) if PARKS_BIAS else bias, peep)
        d_pre, d_peep, d_state = step_backward(fetched, vectors, d_state, tile, place, sequences, FORM)
        recurrent = recurrent_slots(d_pre, FORM)
        if sequences.reset is not None:
            recurrent = keep_where(~place.reset, recurrent)
        totals = add_each(totals, d_pre + d_peep)
        store_pre_gradients(d_pre, tile, place, gradients, FORM)
        if TILING.samples > 2:  # no load can pass those stores, so it finds this step's registers free
            waiting = start_fetch(tile, coming, sequences, saved, gradients, FORM)
        _multiply_and_send(recurrent, held, early_unscale, free, tile, FORM, TILING)
        waiting = await_gradient(waiting, tile, coming, sequences, gradients, FORM, TILING)
        barrier()
        written, free = free, written
        place = coming
    dh = _receive(written, FORM, TILING)
    shared_memory.release(allocations)

    store_state(d_initial, add_to(d_state, 0, dh * late_unscale), tile, batch, sequences.order, FORM)
    if sequences.lengths is not None and sequences.offsets is None:
        for time in range(needed, steps):
            store_pre_gradients(zeros(tile, FORM.slots), tile, locate(tile, time, sequences, batch), gradients, FORM)
    if gradients.vectors is not None:  # a row for each sample of the tile, be it beyond the batch
        every_row = (tile.sample >= 0) & (tile.unit < FORM.hidden)
        rows = Tile(tile.direction, tile.first, tile.sample, tile.unit, every_row, tile.length)
        store_vector_gradients(totals[: FORM.slots], totals[FORM.slots :], rows, gradients, False, FORM)
