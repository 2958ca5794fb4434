"""A layer's whole forward pass in one launch, with W_hh in registers.

A block owns some hidden units, with all their gates, for a tile of samples. A step is

    h -> shared memory -> W_hh[own rows] @ h -> shared memory -> cell update -> h

with two barriers. Where several blocks share the layer, each sends its part of h and receives the whole.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .arguments import Outputs, Parameters, Saved, Sequences
from .exchange import CHUNK_VALUES, Inbox, open_inbox, peek, receive, send, slot
from .resident_common import (
    add_parts,
    allocate_operands,
    allocate_partials,
    as_right_operand,
    barrier,
    hold_weights,
    indices,
    make_tiles,
    mma_layout,
    prefetch_each,
    round_operands,
    summing_layout,
    tile_at_turn,
)
from .step_forward import advance, record
from .tiles import load_each, load_state, load_vectors, locate, of_direction, pointers, store_state, time_of, zeros


@gluon.jit
def _send_h(h: gl.tensor, mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, P: gl.constexpr) -> None:
    """A message is [chunks, samples, chunk]."""
    vector: gl.constexpr = max(P.units // 32, 2 if P.packed else 1)
    layout: gl.constexpr = gl.BlockedLayout([1, vector], [1, 32], [P.warps, 1], [1, 0])
    sample, unit = indices(P.samples, P.units, layout)
    unit += gl.program_id(0) % P.blocks * P.units
    at = slot(mailboxes, mailbox, message, P.chunks * CHUNK_VALUES)
    at += unit // P.chunk * CHUNK_VALUES + unit % P.chunk + sample * P.chunk
    send(at, gl.convert_layout(h, layout), sample >= 0, message, vector)


@gluon.jit
def _inbox(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, P: gl.constexpr) -> Inbox:
    sample, column = indices(P.samples, P.chunk, gl.BlockedLayout([1, 4], [1, 32], [P.warps, 1], [1, 0]))
    at = slot(mailboxes, mailbox, message, P.chunks * CHUNK_VALUES) + (sample * P.chunk + column)
    return open_inbox(at, gl.cdiv(P.blocks * P.units - column, P.chunk), message)


@gluon.jit
def _multiply(
    rounded: gl.tuple, weights: gl.tuple, buffers: gl.tuple, stored: gl.constexpr, cell: gl.constexpr, P: gl.constexpr
) -> gl.tuple:
    """From the chunks of h to each gate's recurrent part for the block's units."""
    operands, partials = buffers
    pieces, w_unscale = weights
    mma: gl.constexpr = mma_layout(P.forward_splits, P.warps)
    h, unscale = rounded
    for chunk in gl.static_range(P.chunks):
        operands[chunk].store(as_right_operand(h[chunk], P.forward_splits))
    h = [operand.load(gl.DotOperandLayout(1, mma, 2)) for operand in operands]
    for gate in gl.static_range(len(partials)):
        product = gl.zeros((P.forward_splits, P.units, P.samples), gl.float32, mma)
        for chunk in gl.static_range(P.chunks):
            product = mma_v2(pieces[chunk * len(partials) + gate], h[chunk], product)
        partials[gate].store(product.permute(0, 2, 1))
    products = [add_parts(partial, cell) for partial in partials]
    if stored == gl.float32:
        unscale = gl.convert_layout(unscale, gl.SliceLayout(1, cell), assert_trivial=True)[:, None] * w_unscale
        products = [product * unscale for product in products]
    return products


@gluon.jit(do_not_specialize=["first_direction", "steps", "batch"])
def resident_forward(
    first_direction: gl.int32,
    steps: gl.int32,
    batch: gl.int32,
    projected: gl.tensor,
    parameters: Parameters,
    sequences: Sequences,
    initial: gl.tuple,
    final: gl.tuple,
    outputs: Outputs,
    saved: Saved,
    mailboxes: gl.tensor,
    F: gl.constexpr,
    P: gl.constexpr,
) -> None:
    """The grid is (groups * blocks, directions). A group's blocks share the units of the same samples."""
    stored: gl.constexpr = projected.dtype.element_ty
    SPLITS: gl.constexpr = P.forward_splits
    cell: gl.constexpr = gl.SliceLayout(0, summing_layout(SPLITS, P.samples, P.units, P.warps))
    group, groups = gl.program_id(0) // P.blocks, gl.num_programs(0) // P.blocks
    unit0, direction = gl.program_id(0) % P.blocks * P.units, first_direction + gl.program_id(1)
    mailbox = (group * F.directions + direction) * P.tiles
    sample, unit = indices(P.samples, P.units, cell)
    unit += unit0

    weights = hold_weights(of_direction(parameters.w_hh, direction), unit0, SPLITS, False, F, P)
    vectors = load_vectors(parameters, direction, unit, F)
    operands = allocate_operands(P.chunks, stored, SPLITS, P.chunk, P)
    partials = allocate_partials(F.gates, SPLITS, P)

    message = 0
    for first in range(group * P.tiles * P.samples, batch, groups * P.tiles * P.samples):
        tiles, needed = make_tiles(direction, first, sample, unit, sequences, steps, batch, F, P)
        states = [load_state(initial, each, batch, F) for each in tiles]
        if P.blocks > 1:
            for n in gl.static_range(P.tiles):
                _send_h(states[n][0], mailboxes, mailbox + n, message, P)
        if P.early:
            peeked = peek(_inbox(mailboxes, mailbox, message, P), P.chunks)

        barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
        for turn in range(needed * P.tiles):  # one tile's h travels while the block works on the others
            step, k = turn // P.tiles, turn % P.tiles
            tile = tile_at_turn(tiles, k, sequences, steps, batch, F, P)
            place = locate(tile, time_of(step, needed, tile, F), sequences, batch)
            x = load_each(pointers(projected, place.row, tile, F.gates, F), place.active, 0, F.gates, F)
            if P.blocks > 1:
                inbox = _inbox(mailboxes, mailbox + k, message + step, P)
                h = receive(inbox, peeked if P.early else peek(inbox, P.chunks))
            else:
                h = states[0][:1]
            rounded = round_operands(h, stored)
            if P.early:
                coming = _inbox(mailboxes, mailbox + (turn + 1) % P.tiles, message + (turn + 1) // P.tiles, P)
                peeked = peek(coming, P.chunks)
            products = _multiply(rounded, weights, (operands, partials), stored, cell, P)
            state, values = advance(x, products, vectors, states[0], place, sequences, F)
            if P.blocks > 1:
                _send_h(state[0], mailboxes, mailbox + k, message + step + 1, P)
            record(values, tile, place, sequences, outputs, saved, F)
            if P.ahead > 0:
                soon = locate(tile, time_of(gl.minimum(step + P.ahead, needed - 1), needed, tile, F), sequences, batch)
                prefetch_each(pointers(projected, soon.row, tile, F.gates, F), soon.active, 0, F.gates, F)
            states = states[1:] + (state,)
        message += needed

        for n in gl.static_range(P.tiles):
            store_state(final, states[n], tiles[n], batch, F)
            if sequences.lengths is not None and sequences.offsets is None:
                nothing = zeros(tiles[n], F.states)
                blank = (zeros(tiles[n], F.slots), nothing, nothing, zeros(tiles[n], F.gates))
                for time in range(needed, steps):
                    record(blank, tiles[n], locate(tiles[n], time, sequences, batch), sequences, outputs, saved, F)
            if P.blocks > 1 and first + groups * P.tiles * P.samples < batch:
                last = _inbox(mailboxes, mailbox + n, message, P)
                receive(last, peek(last, P.chunks))  # sends and receives must alternate
        message += 1
