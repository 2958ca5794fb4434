"""A layer's whole forward pass in one launch, with W_hh in the registers of several blocks.

A block owns some hidden units, with all their gates, for a tile of samples. A step is

    h -> shared memory -> W_hh[own rows] @ h -> shared memory -> cell update -> h

with two barriers. Each block sends its part of h and receives the whole. With 16 units, h skips shared memory.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....call import Sequences
from ....definitions.cell import Weights
from ...buffers import Outputs, Saved
from ...step.forward import record, step_forward
from ...step.tiles import (
    gate_pointers,
    load_each,
    load_state,
    load_vectors,
    locate,
    of_direction,
    store_state,
    zeros,
)
from ...triton_internals import barrier
from ..common import indices
from .exchange import CHUNK_VALUES, Inbox, open_inbox, peek, receive, send, slot
from .operands import allocate_operands, as_right_operand, hold_weights, mma_layout, right_layout, round_operands
from .partial_sums import add_parts, allocate_partials, cell_layout
from .turns import at_turn, make_tiles

WORD = gl.constexpr(1)  # a thread may have a single unit's h to send


@gluon.constexpr_function
def _is_direct(tiling: Any) -> bool:
    """Whether each warp has columns of W_hh that no other has, and so reads just those of h, with no shared memory."""
    return tiling.splits.value == tiling.warps.value


@gluon.jit
def _position(sample: gl.tensor, column: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """Of a value of h in its chunk of a message. A thread reads four adjacent ones."""
    if _is_direct(TILING):  # the order of an mma's right operand: a lane has columns 0, 1, 8 and 9, from every second
        at = column // 16 * 128 + sample * 16 + column % 8 // 2 * 4 + column % 16 // 8 * 2 + column % 2
    else:
        at = sample * TILING.chunk + column
    return at


@gluon.jit
def _send_h(h: gl.tensor, mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> None:
    layout: gl.constexpr = h.type.layout
    sample, unit = indices(TILING.samples, TILING.units, layout)
    unit += gl.program_id(0) % TILING.blocks * TILING.units
    at = slot(mailboxes, mailbox, message, TILING.chunks * CHUNK_VALUES)
    at += unit // TILING.chunk * CHUNK_VALUES + _position(sample, unit % TILING.chunk, TILING)
    send(at, h, sample >= 0, message, WORD)


@gluon.jit
def _inbox(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> Inbox:
    """Its chunks are right operands, [warps, 16, samples], if the warps read directly; else [samples, chunk]."""
    if _is_direct(TILING):
        right: gl.constexpr = right_layout(TILING.splits, TILING.warps)
        warp = gl.arange(0, TILING.warps, gl.SliceLayout(1, gl.SliceLayout(2, right)))[:, None][:, :, None]
        depth, sample = indices(16, TILING.samples, gl.SliceLayout(0, right))
        sample, column = sample[None, :, :], 16 * warp + depth[None, :, :]
    else:
        rows: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [TILING.warps, 1], [1, 0])
        sample, column = indices(TILING.samples, TILING.chunk, rows)
    at = slot(mailboxes, mailbox, message, TILING.chunks * CHUNK_VALUES) + _position(sample, column, TILING)
    return open_inbox(at, (TILING.chunks - 1) * TILING.chunk + column < TILING.blocks * TILING.units, message)


@gluon.jit
def _as_operands(h: gl.tuple, operands: gl.tuple, FORM: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """The chunks of h as right operands, and what undoes their scaling: by warp if direct, and by sample."""
    h, unscale = round_operands(h, FORM.dtype)
    if not _is_direct(TILING):
        for chunk in gl.static_range(TILING.chunks):
            operands[chunk].store(as_right_operand(h[chunk], TILING.splits))
        h = [operand.load(right_layout(TILING.splits, TILING.warps)) for operand in operands]
    return h, unscale


@gluon.jit
def _multiply(
    scaled: gl.tuple, held: gl.tuple, partials: gl.tuple, cell: gl.constexpr, FORM: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """Each gate's recurrent part for the block's units."""
    h, unscale = scaled
    pieces, w_unscale = held
    mma: gl.constexpr = mma_layout(TILING.splits, TILING.warps)
    parts = ()
    for gate in gl.static_range(FORM.gates):
        product = gl.zeros((TILING.splits, TILING.units, TILING.samples), gl.float32, mma)
        for chunk in gl.static_range(TILING.chunks):
            product = mma_v2(pieces[chunk * FORM.gates + gate], h[chunk], product)
        parts += (product,)
    if FORM.dtype == gl.float32 and _is_direct(TILING):
        unscale = gl.convert_layout(unscale * w_unscale, gl.SliceLayout(1, mma))[:, None, :]
        parts = [part * unscale for part in parts]
    products = add_parts([part.permute(0, 2, 1) for part in parts], partials, cell, TILING)
    if FORM.dtype == gl.float32 and not _is_direct(TILING):
        unscale = gl.convert_layout(unscale * w_unscale, gl.SliceLayout(1, cell), assert_trivial=True)[:, None]
        products = [product * unscale for product in products]
    return products


@gluon.jit
def _load_input(projected: gl.tensor, where: gl.tuple, FORM: gl.constexpr) -> gl.tuple:
    """A turn before its use, which is long enough for a read from HBM."""
    tile, place = where
    return load_each(gate_pointers(projected, place.row, tile, FORM.gates, FORM.gates, FORM), place.active)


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
    SPLITS: gl.constexpr = TILING.splits
    cell: gl.constexpr = cell_layout(SPLITS, TILING.units)
    for later_direction in range(FORM.directions if TILING.directions_in_turn else 1):
        direction = gl.program_id(1) + later_direction
        group, groups = gl.program_id(0) // TILING.blocks, gl.num_programs(0) // TILING.blocks
        unit0 = gl.program_id(0) % TILING.blocks * TILING.units
        mailbox = (group * FORM.directions + direction) * TILING.tiles
        sample, unit = indices(TILING.samples, TILING.units, cell)
        unit += unit0

        held = hold_weights(of_direction(weights.w_hh, direction), unit0, SPLITS, False, FORM, TILING)
        vectors = load_vectors(weights, direction, unit, FORM)
        operands = allocate_operands(
            0 if _is_direct(TILING) else TILING.chunks, FORM.dtype, SPLITS, TILING.chunk, TILING
        )
        partials = allocate_partials(FORM.gates, SPLITS, TILING)

        message = 0
        for first in range(group * TILING.tiles * TILING.samples, batch, groups * TILING.tiles * TILING.samples):
            tiles, needed = make_tiles(direction, first, sample, unit, sequences, steps, batch, FORM, TILING)
            states = [load_state(initial, each, batch, sequences.order, FORM) for each in tiles]
            for n in gl.static_range(TILING.tiles):
                _send_h(states[n][0], mailboxes, mailbox + n, message, TILING)
            if TILING.early:
                peeked = peek(_inbox(mailboxes, mailbox, message, TILING), TILING.chunks, WORD)
            x = _load_input(projected, at_turn(0, needed, tiles, sequences, steps, batch, False, FORM, TILING), FORM)

            barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
            for turn in range(needed * TILING.tiles):  # one tile's h travels while the block works on the others
                step, k = turn // TILING.tiles, turn % TILING.tiles
                tile, place = at_turn(turn, needed, tiles, sequences, steps, batch, False, FORM, TILING)
                following = at_turn(turn + 1, needed, tiles, sequences, steps, batch, False, FORM, TILING)
                if _is_direct(TILING):
                    barrier()  # the last turn's partial sums have been read: better to learn that before the wait
                inbox = _inbox(mailboxes, mailbox + k, message + step, TILING)
                h = receive(inbox, peeked if TILING.early else peek(inbox, TILING.chunks, WORD), WORD)
                scaled, from_input = _as_operands(h, operands, FORM, TILING), x
                if TILING.early:  # after the barrier, which would wait for these loads to be issued
                    later, coming = (turn + 1) // TILING.tiles, (turn + 1) % TILING.tiles
                    x = _load_input(projected, following, FORM)
                    peeked = peek(_inbox(mailboxes, mailbox + coming, message + later, TILING), TILING.chunks, WORD)
                products = _multiply(scaled, held, partials, cell, FORM, TILING)
                state, values = step_forward(from_input, products, vectors, states[0], place, sequences, FORM)
                _send_h(state[0], mailboxes, mailbox + k, message + step + 1, TILING)
                if not TILING.early:
                    x = _load_input(projected, following, FORM)
                record(values, tile, place, sequences, outputs, saved, FORM)
                states = states[1:] + (state,)
            message += needed

            for n in gl.static_range(TILING.tiles):
                store_state(final, states[n], tiles[n], batch, sequences.order, FORM)
                if sequences.lengths is not None and sequences.offsets is None:
                    nothing = zeros(tiles[n], FORM.states)
                    blank = (zeros(tiles[n], FORM.slots), nothing, nothing, zeros(tiles[n], FORM.gates))
                    for time in range(needed, steps):
                        record(
                            blank, tiles[n], locate(tiles[n], time, sequences, batch), sequences, outputs, saved, FORM
                        )
                if first + groups * TILING.tiles * TILING.samples < batch:
                    last = _inbox(mailboxes, mailbox + n, message, TILING)
                    receive(last, peek(last, TILING.chunks, WORD), WORD)  # sends and receives must alternate
                    barrier()  # a warp may have heard from only some of the blocks
            message += 1
