"""A narrow layer's whole forward pass in one launch, with W_hh in registers.

A warp owns 16 units, with all their gates. A step is

    own h -> shared memory -> barrier -> W_hh[own rows] @ all of h -> cell update -> own h

and the products never leave their threads. In float32 each warp scales its own part of each sample's h, so finding
the scale takes no barrier. Every reader then brings the parts to a common scale.

A buffer has a row for each column of the right operand: h in 16 bits, then half of each part's exponent. A sample uses
only the row of its first column, which its other columns repeat.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....call import Sequences
from ....definitions.cell import Weights
from ...buffers import Outputs, Saved
from ...step.forward import record, step_forward
from ...step.tiles import (
    Tile,
    load_state,
    load_vectors,
    locate,
    of_direction,
    store_state,
    zeros,
)
from ...triton_internals import barrier
from .. import shared_memory
from ..common import indices, largest_bits, neighbours, operand_type, scale_for, unscale_for
from ..reading_ahead import await_input, load_input, prefetch_input, set_aside, take_up
from .layouts import (
    for_result_columns,
    forward_layout,
    in_layout,
    mma_layout,
    one_of_each_pair,
    right_layout,
)
from .scaling import largest_exponent, maximum_of
from .schedule import look_ahead, own_tile, place_of, places_ahead
from .weights import hold_weights


@gluon.constexpr_function
def _row_bytes(units: int) -> int:
    """An odd multiple of 16: a read's eight rows of 16 bytes, and a write's four even rows of 32, share no bank."""
    return 2 * units + 48


@gluon.jit
def _pairs(values: gl.tensor) -> gl.tuple:
    """The even units and the odd ones."""
    return gl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))


@gluon.jit
def _share(h: gl.tensor, buffer: gl.tensor, tile: Tile, FORM: gl.constexpr, TILING: gl.constexpr) -> None:
    """Writes the warp's part of h, for all warps to read after the next barrier."""
    PACK: gl.constexpr = neighbours(h.type.layout)
    row = buffer + tile.sample * (8 // TILING.samples * _row_bytes(TILING.units))
    if FORM.dtype == gl.float32:
        # A group is the lanes that hold the same sample, or with eight samples the same two.
        own, at = h, row + tile.unit // 16 * 4
        group = gl.broadcast(tile.sample // (TILING.samples // min(TILING.samples, 4)), h)[0]
        if PACK == 2:
            own, at, group = largest_bits(_pairs(h)), _pairs(at)[0], _pairs(group)[0]
        exponent = largest_exponent(own, group, min(TILING.samples, 4))
        shared_memory.store(at, 2 * TILING.units, exponent >> 1, 1)
        scale = scale_for(exponent)
        if PACK == 2:
            scale = in_layout(gl.join(scale, scale).reshape(h.shape), forward_layout(TILING.samples, TILING.units))
        h *= scale
    shared_memory.store(row + 2 * tile.unit, 0, h.to(operand_type(FORM.dtype)), PACK)


@gluon.jit
def _to_common_scale(parts: gl.tuple, halved: gl.tuple) -> gl.tuple:
    """Each warp's part at the scale of its sample's largest, and the factor that unscales each column of a result.

    The ratio of two scales may be too small for float16, so a part is multiplied by its square root twice. That
    root's exponent is the difference of the halved ones.
    """
    largest = maximum_of(halved[: len(parts)])
    ptx: gl.constexpr = "{ .reg .b32 once; mul.rn.f16x2 once, $1, $2; mul.rn.f16x2 $0, once, $2; }"
    scaled = ()
    for k in gl.static_range(len(parts)):
        root = (halved[k] - largest + (127 << 23)).to(gl.float32, bitcast=True).to(gl.float16)[:, None, :]
        scaled += (gl.inline_asm_elementwise(ptx, "=r,r,r", [parts[k], root], gl.float16, True, 2),)
    return scaled, for_result_columns(unscale_for(largest << 1))


@gluon.jit
def _gather(buffer: gl.tensor, FORM: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Each warp's part of h as a right operand, and in float32 the factor that unscales a result."""
    PARTS: gl.constexpr = (FORM.hidden + 15) // 16
    ROW: gl.constexpr = _row_bytes(TILING.units)
    COPIES: gl.constexpr = 8 // TILING.samples
    right: gl.constexpr = right_layout(TILING.warps)
    parts, halved, unscale = (), (), 1.0
    if FORM.dtype == gl.float32:
        warp, column = indices(TILING.warps, 8, gl.SliceLayout(1, right))
        row = buffer + (column // COPIES * COPIES * ROW + 0 * warp)
        for first in gl.static_range(0, PARTS, 4):
            halved += shared_memory.load_integers(row, 2 * TILING.units + 4 * first, min(4, TILING.warps))
    depth, column = indices(16, 8, gl.SliceLayout(0, right))
    lane = (4 * column + depth % 8 // 2)[None, :, :] + gl.zeros((TILING.warps, 16, 8), gl.int32, right)
    at = buffer + (lane % 8 // COPIES * COPIES * ROW + lane // 8 * 16)
    for first in gl.static_range(0, PARTS, 2):
        parts += shared_memory.load_right_operands(at, 32 * first, operand_type(FORM.dtype))
    if FORM.dtype == gl.float32:
        parts, unscale = _to_common_scale(parts[:PARTS], halved)
    return parts, unscale


@gluon.jit
def _own(result: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """From [warps, 16, 8] to [samples, units]. Of the copies of a value, one thread keeps one."""
    columns = result.reshape(TILING.warps, 2, 8, 4, 2).permute(3, 0, 2, 1, 4)
    if TILING.samples == 8:
        found = columns.permute(0, 4, 1, 2, 3).reshape(8, TILING.units)
    else:
        found = gl.split(columns)[0].reshape(4, TILING.units)
    found = in_layout(found, forward_layout(found.shape[0], TILING.units))
    if TILING.samples == 2:
        found = one_of_each_pair(found, forward_layout(2, TILING.units))
    return found


@gluon.jit
def _multiply(w: gl.tuple, parts: gl.tuple, TILING: gl.constexpr) -> gl.tensor:
    """One gate's recurrent part."""
    product = gl.zeros((TILING.warps, 16, 8), gl.float32, mma_layout(TILING.warps))
    for k in gl.static_range(len(w)):
        product = mma_v2(w[k], parts[k], product)
    return _own(product, TILING)


@gluon.jit
def resident_forward(
    steps: gl.int32,
    batch: gl.int32,
    projected: gl.tensor,
    weights: Weights,
    sequences: Sequences,
    initial: gl.tuple,
    final: gl.tuple,
    outputs: Outputs,
    saved: Saved,
    mailboxes: None,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """The grid is (tiles of samples, directions)."""
    # The next input is loaded as soon as its registers are free. A 16-bit one leaves them at once, to be widened,
    # unless eight samples leave no room for that. A wavefront must have it by the end of the step.
    LOADS_EARLY: gl.constexpr = (FORM.dtype != gl.float32 and TILING.samples < 8) or TILING.layers > 1
    BUFFER: gl.constexpr = 8 * _row_bytes(TILING.units)
    tile, needed = own_tile(forward_layout(TILING.samples, TILING.units), sequences, steps, batch, FORM, TILING)
    held, w_unscale = hold_weights(of_direction(weights.w_hh, tile.direction), False, FORM, TILING)
    vectors = load_vectors(weights, tile.direction, tile.unit, FORM)
    state = load_state(initial, tile, batch, sequences.order, FORM)
    place = place_of(0, needed, tile, sequences, batch, FORM)
    first_x = load_input(projected, tile, place, FORM)
    x = await_input(set_aside(first_x), projected, tile, place, FORM, TILING)
    nothing = zeros(tile, FORM.states)
    blank = (zeros(tile, FORM.slots), nothing, nothing, zeros(tile, FORM.gates))

    allocations, written, free = shared_memory.reserve(BUFFER, 0, 4 * FORM.exchanged * TILING.samples * TILING.warps)
    _share(state[0], written, tile, FORM, TILING)
    known = places_ahead(place, 0, 1, needed, tile, sequences, batch, FORM, TILING)
    barrier()
    for step in range(needed):
        parts, unscale = _gather(written, FORM, TILING)
        coming, soon, known = look_ahead(known, place, step, 1, needed, tile, sequences, batch, FORM, TILING)
        from_input = [each.to(gl.float32) for each in take_up(x, first_x)]
        if LOADS_EARLY:
            x = set_aside(load_input(projected, tile, coming, FORM))
        if TILING.ahead > 0:
            prefetch_input(projected, tile, soon, FORM)
        products = [_multiply(w, parts, TILING) for w in held]
        if FORM.dtype == gl.float32:
            unscale = _own(unscale * w_unscale, TILING)
            products = [product * unscale for product in products]
        state, values = step_forward(from_input, products, vectors, state, place, sequences, FORM)
        record(values, tile, place, sequences, outputs, saved, FORM)
        if not LOADS_EARLY:
            x = set_aside(load_input(projected, tile, coming, FORM))
        _share(state[0], free, tile, FORM, TILING)
        x = await_input(x, projected, tile, coming, FORM, TILING)  # here its branch splits no work in two
        barrier()
        written, free, place = free, written, coming
    shared_memory.release(allocations)

    store_state(final, state, tile, batch, sequences.order, FORM)
    if sequences.lengths is not None and sequences.offsets is None:
        for time in range(needed, steps):
            record(blank, tile, locate(tile, time, sequences, batch), sequences, outputs, saved, FORM)
