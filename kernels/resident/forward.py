"""A layer's whole forward pass in one launch, with W_hh in registers.

A block owns some hidden units, with all their gates, for a tile of samples. A step is

    h -> shared memory -> W_hh[own rows] @ h -> shared memory -> cell update -> h

with two barriers. Where several blocks share the layer, each sends its part of h and receives the whole.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Outputs, Saved
from ..step.forward import record, step_forward
from ..step.tiles import (
    gate_pointers,
    load_each,
    load_state,
    load_vectors,
    locate,
    of_direction,
    store_state,
    time_of,
    zeros,
)
from .common import (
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
from .exchange import CHUNK_VALUES, Inbox, open_inbox, peek, receive, send, slot


@gluon.jit
def _send_h(h: gl.tensor, mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> None:
    """A message is [chunks, samples, chunk]."""
    vector: gl.constexpr = max(TILING.units // 32, 1)
    layout: gl.constexpr = gl.BlockedLayout([1, vector], [1, 32], [TILING.warps, 1], [1, 0])
    sample, unit = indices(TILING.samples, TILING.units, layout)
    unit += gl.program_id(0) % TILING.blocks * TILING.units
    at = slot(mailboxes, mailbox, message, TILING.chunks * CHUNK_VALUES)
    at += unit // TILING.chunk * CHUNK_VALUES + unit % TILING.chunk + sample * TILING.chunk
    send(at, gl.convert_layout(h, layout), sample >= 0, message, vector)


@gluon.jit
def _inbox(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> Inbox:
    sample, column = indices(TILING.samples, TILING.chunk, gl.BlockedLayout([1, 4], [1, 32], [TILING.warps, 1], [1, 0]))
    at = slot(mailboxes, mailbox, message, TILING.chunks * CHUNK_VALUES) + (sample * TILING.chunk + column)
    return open_inbox(at, gl.cdiv(TILING.blocks * TILING.units - column, TILING.chunk), message)


@gluon.jit
def _multiply(
    rounded: gl.tuple,
    held: gl.tuple,
    buffers: gl.tuple,
    stored: gl.constexpr,
    cell: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """From the chunks of h to each gate's recurrent part for the block's units."""
    operands, partials = buffers
    pieces, w_unscale = held
    mma: gl.constexpr = mma_layout(TILING.forward_splits, TILING.warps)
    h, unscale = rounded
    for chunk in gl.static_range(TILING.chunks):
        operands[chunk].store(as_right_operand(h[chunk], TILING.forward_splits))
    h = [operand.load(gl.DotOperandLayout(1, mma, 2)) for operand in operands]
    for gate in gl.static_range(len(partials)):
        product = gl.zeros((TILING.forward_splits, TILING.units, TILING.samples), gl.float32, mma)
        for chunk in gl.static_range(TILING.chunks):
            product = mma_v2(pieces[chunk * len(partials) + gate], h[chunk], product)
        partials[gate].store(product.permute(0, 2, 1))
    products = [add_parts(partial, cell) for partial in partials]
    if stored == gl.float32:
        unscale = gl.convert_layout(unscale, gl.SliceLayout(1, cell), assert_trivial=True)[:, None] * w_unscale
        products = [product * unscale for product in products]
    return products


@gluon.jit
def _run_direction(
    direction: gl.tensor,
    steps: gl.tensor,
    batch: gl.tensor,
    projected: gl.tensor,
    weights: Weights,
    sequences: Sequences,
    initial: gl.tuple,
    final: gl.tuple,
    outputs: Outputs,
    saved: Saved,
    mailboxes: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    SPLITS: gl.constexpr = TILING.forward_splits
    cell: gl.constexpr = gl.SliceLayout(0, summing_layout(SPLITS, TILING.samples, TILING.units, TILING.warps))
    group, groups = gl.program_id(0) // TILING.blocks, gl.num_programs(0) // TILING.blocks
    unit0 = gl.program_id(0) % TILING.blocks * TILING.units
    mailbox = (group * FORM.directions + direction) * TILING.tiles
    sample, unit = indices(TILING.samples, TILING.units, cell)
    unit += unit0

    held = hold_weights(of_direction(weights.w_hh, direction), unit0, SPLITS, False, FORM, TILING)
    vectors = load_vectors(weights, direction, unit, FORM)
    operands = allocate_operands(TILING.chunks, FORM.dtype, SPLITS, TILING.chunk, TILING)
    partials = allocate_partials(FORM.gates, SPLITS, TILING)

    message = 0
    for first in range(group * TILING.tiles * TILING.samples, batch, groups * TILING.tiles * TILING.samples):
        tiles, needed = make_tiles(direction, first, sample, unit, sequences, steps, batch, FORM, TILING)
        states = [load_state(initial, each, batch, sequences.order, FORM) for each in tiles]
        if TILING.blocks > 1:
            for n in gl.static_range(TILING.tiles):
                _send_h(states[n][0], mailboxes, mailbox + n, message, TILING)
        if TILING.early:
            peeked = peek(_inbox(mailboxes, mailbox, message, TILING), TILING.chunks)

        barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
        for turn in range(needed * TILING.tiles):  # one tile's h travels while the block works on the others
            step, k = turn // TILING.tiles, turn % TILING.tiles
            tile = tile_at_turn(tiles, k, sequences, steps, batch, FORM, TILING)
            place = locate(tile, time_of(step, needed, tile, FORM), sequences, batch)
            x = load_each(gate_pointers(projected, place.row, tile, FORM.gates, FORM.gates, FORM), place.active)
            if TILING.blocks > 1:
                inbox = _inbox(mailboxes, mailbox + k, message + step, TILING)
                h = receive(inbox, peeked if TILING.early else peek(inbox, TILING.chunks))
            else:
                h = states[0][:1]
            rounded = round_operands(h, FORM.dtype)
            if TILING.early:
                coming = _inbox(
                    mailboxes, mailbox + (turn + 1) % TILING.tiles, message + (turn + 1) // TILING.tiles, TILING
                )
                peeked = peek(coming, TILING.chunks)
            products = _multiply(rounded, held, (operands, partials), FORM.dtype, cell, TILING)
            state, values = step_forward(x, products, vectors, states[0], place, sequences, FORM)
            if TILING.blocks > 1:
                _send_h(state[0], mailboxes, mailbox + k, message + step + 1, TILING)
            record(values, tile, place, sequences, outputs, saved, FORM)
            if TILING.ahead > 0:
                soon = locate(
                    tile, time_of(gl.minimum(step + TILING.ahead, needed - 1), needed, tile, FORM), sequences, batch
                )
                prefetch_each(gate_pointers(projected, soon.row, tile, FORM.gates, FORM.gates, FORM), soon.active)
            states = states[1:] + (state,)
        message += needed

        for n in gl.static_range(TILING.tiles):
            store_state(final, states[n], tiles[n], batch, sequences.order, FORM)
            if sequences.lengths is not None and sequences.offsets is None:
                nothing = zeros(tiles[n], FORM.states)
                blank = (zeros(tiles[n], FORM.slots), nothing, nothing, zeros(tiles[n], FORM.gates))
                for time in range(needed, steps):
                    record(blank, tiles[n], locate(tiles[n], time, sequences, batch), sequences, outputs, saved, FORM)
            if TILING.blocks > 1 and first + groups * TILING.tiles * TILING.samples < batch:
                last = _inbox(mailboxes, mailbox + n, message, TILING)
                receive(last, peek(last, TILING.chunks))  # sends and receives must alternate
        message += 1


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
    mailboxes: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """The grid is (groups * blocks, directions). A group's blocks share the units of the same samples."""
    if TILING.directions_in_turn:
        for direction in range(FORM.directions):
            _run_direction(
                direction,
                steps,
                batch,
                projected,
                weights,
                sequences,
                initial,
                final,
                outputs,
                saved,
                mailboxes,
                FORM,
                TILING,
            )
    else:
        _run_direction(
            gl.program_id(1),
            steps,
            batch,
            projected,
            weights,
            sequences,
            initial,
            final,
            outputs,
            saved,
            mailboxes,
            FORM,
            TILING,
        )
