"""A layer's whole backward pass through time in one launch, with W_hh in the registers of several blocks.

A block holds the same rows of W_hh as in the forward pass, transposed. A step is

    dh -> cell gradient -> shared memory -> W_hh[own rows]^T @ d_pre -> the other blocks -> shared memory -> dh

That product is a partial sum for every unit. Each block sends the others
their parts and adds up those it receives: a quarter of what receiving the LSTM's gate gradients would take.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....call import Sequences
from ....definitions.cell import Weights
from ...buffers import Saved
from ...step.arguments import Gradients
from ...step.backward import add_to, fetch, step_backward, store_pre_gradients, store_vector_gradients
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
from ..common import indices
from .exchange import CHUNK_VALUES, Inbox, before_waiting, open_inbox, peek, receive, send, slot
from .operands import allocate_operands, as_right_operand, hold_weights, mma_layout, right_layout, round_operands
from .partial_sums import add_parts, allocate_partials, cell_layout
from .turns import at_turn, make_tiles

WORD = gl.constexpr(2)  # a thread's part of a product has two samples side by side


@gluon.jit
def _send_part(
    part: gl.tensor,
    CHUNK: gl.constexpr,
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    message: gl.tensor,
    TILING: gl.constexpr,
) -> None:
    """A message is [receiver, sender, units, samples], so that a warp's stores and its loads are both contiguous."""
    size: gl.constexpr = TILING.chunks * CHUNK_VALUES
    unit, sample = indices(TILING.chunk, TILING.samples, gl.SliceLayout(0, part.type.layout))
    at = slot(mailboxes, mailbox, message, TILING.blocks * size) + gl.program_id(0) % TILING.blocks * (
        TILING.units * TILING.samples
    )
    at += unit // TILING.units * size + unit % TILING.units * TILING.samples + sample
    at += CHUNK * (TILING.chunk // TILING.units) * size
    send(at[None, :, :], part, (CHUNK * TILING.chunk + unit < TILING.blocks * TILING.units)[None, :, :], message, WORD)


@gluon.jit
def _inbox(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> Inbox:
    size: gl.constexpr = TILING.chunks * CHUNK_VALUES
    row, sample = indices(TILING.chunk, TILING.samples, gl.BlockedLayout([1, 4], [16, 2], [TILING.warps, 1], [1, 0]))
    at = slot(mailboxes, mailbox, message, TILING.blocks * size) + gl.program_id(0) % TILING.blocks * size
    return open_inbox(
        at + (row * TILING.samples + sample),
        (TILING.chunks - 1) * TILING.chunk + row < TILING.blocks * TILING.units,
        message,
    )


@gluon.jit
def _collect(inbox: Inbox, peeked: gl.tuple, partials: gl.tuple, cell: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    """The recurrent part of dh for the block's units."""
    chunks = receive(inbox, peeked, WORD)
    total = chunks[0]
    for chunk in gl.static_range(1, TILING.chunks):
        total += chunks[chunk]
    parts = total.reshape(TILING.chunk // TILING.units, TILING.units, TILING.samples).permute(0, 2, 1)
    return add_parts((parts,), partials, cell, TILING)[0]


@gluon.jit
def _share(
    d_pre: gl.tuple, w_unscale: gl.tensor, buffers: gl.tuple, FORM: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """Gives every warp the gates' gradients as right operands, and for each sample the factor of their product."""
    operands, factors = buffers
    mma: gl.constexpr = mma_layout(1, TILING.warps)
    d_pre, unscale = round_operands(d_pre, FORM.dtype)
    for gate in gl.static_range(FORM.gates):
        operands[gate].store(as_right_operand(d_pre[gate], 1))
    if FORM.dtype == gl.float32:
        factors.store(unscale * w_unscale)
        unscale = factors.load(gl.SliceLayout(0, gl.SliceLayout(1, mma)))[None, :][:, None, :]
    return [operand.load(right_layout(1, TILING.warps)) for operand in operands], unscale


@gluon.jit
def _multiply_and_send(
    shared: gl.tuple,
    pieces: gl.tuple,
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    message: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """Sends each chunk of the product as soon as it is ready."""
    d_pre, unscale = shared
    for chunk in gl.static_range(TILING.chunks):
        part = gl.zeros((1, TILING.chunk, TILING.samples), gl.float32, mma_layout(1, TILING.warps))
        for gate in gl.static_range(FORM.gates):
            part = mma_v2(pieces[chunk * FORM.gates + gate], d_pre[gate], part)
        _send_part(part * unscale if FORM.dtype == gl.float32 else part, chunk, mailboxes, mailbox, message, TILING)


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
    mailboxes: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """The grid is that of `resident_forward`."""
    PARTS: gl.constexpr = TILING.chunk // TILING.units
    cell: gl.constexpr = cell_layout(PARTS, TILING.units)
    for later_direction in range(FORM.directions if TILING.directions_in_turn else 1):
        direction = gl.program_id(1) + later_direction
        group, groups = gl.program_id(0) // TILING.blocks, gl.num_programs(0) // TILING.blocks
        unit0 = gl.program_id(0) % TILING.blocks * TILING.units
        mailbox = (group * FORM.directions + direction) * TILING.tiles
        sample, unit = indices(TILING.samples, TILING.units, cell)
        unit += unit0

        pieces, w_unscale = hold_weights(of_direction(weights.w_hh, direction), unit0, 1, True, FORM, TILING)
        vectors = load_vectors(weights, direction, unit, FORM)
        operands = allocate_operands(FORM.gates, FORM.dtype, 1, TILING.units, TILING)
        factors = gl.allocate_shared_memory(gl.float32, (TILING.samples,), gl.SwizzledSharedLayout(1, 1, 1, [0]))
        buffers = (operands, factors)
        partials = allocate_partials(1, PARTS, TILING)

        # Each thread sums the vectors' gradients over all its steps and tiles, into one row of `gradients.vectors`.
        own_rows = Tile(
            direction, group.to(gl.int64) * TILING.samples, sample, unit, (sample >= 0) & (unit < FORM.hidden), sample
        )
        totals = zeros(own_rows, FORM.slots + FORM.peepholes)

        message = 0
        for first in range(group * TILING.tiles * TILING.samples, batch, groups * TILING.tiles * TILING.samples):
            tiles, needed = make_tiles(direction, first, sample, unit, sequences, steps, batch, FORM, TILING)
            d_states = [load_state(d_final, each, batch, sequences.order, FORM) for each in tiles]
            nothing = gl.zeros((1, TILING.chunk, TILING.samples), gl.float32, mma_layout(1, TILING.warps))
            for n in gl.static_range(TILING.tiles):
                for chunk in gl.static_range(TILING.chunks):
                    _send_part(nothing, chunk, mailboxes, mailbox + n, message, TILING)
            if TILING.early:
                peeked = peek(_inbox(mailboxes, mailbox, message, TILING), TILING.chunks, WORD)
            opening, at_opening = at_turn(0, needed, tiles, sequences, steps, batch, True, FORM, TILING)
            fetched = fetch(opening, at_opening, sequences, saved, gradients, FORM)

            barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
            for turn in range(needed * TILING.tiles):
                done, k = turn // TILING.tiles, turn % TILING.tiles
                tile, place = at_turn(turn, needed, tiles, sequences, steps, batch, True, FORM, TILING)
                following, at_following = at_turn(turn + 1, needed, tiles, sequences, steps, batch, True, FORM, TILING)
                inbox = _inbox(mailboxes, mailbox + k, message + done, TILING)
                # The activations do not depend on dh, so the call below reuses this one's. A sum may be sent only once.
                if TILING.tiles == 1 and FORM.exchanged == 0:
                    before_waiting(step_backward(fetched, vectors, d_states[0], tile, place, sequences, FORM)[0])
                if not TILING.early:
                    peeked = peek(inbox, TILING.chunks, WORD)
                dh = _collect(inbox, peeked, partials, cell, TILING)
                d_after = add_to(d_states[0], 0, dh)
                d_pre, d_peep, d_state = step_backward(fetched, vectors, d_after, tile, place, sequences, FORM)
                recurrent = recurrent_slots(d_pre, FORM)
                if sequences.reset is not None:
                    recurrent = keep_where(~place.reset, recurrent)
                shared = _share(recurrent, w_unscale, buffers, FORM, TILING)
                if TILING.early:  # a turn before its use, which covers a read from HBM; else in the message's shadow
                    fetched = fetch(following, at_following, sequences, saved, gradients, FORM)
                    later, coming = (turn + 1) // TILING.tiles, (turn + 1) % TILING.tiles
                    peeked = peek(_inbox(mailboxes, mailbox + coming, message + later, TILING), TILING.chunks, WORD)
                _multiply_and_send(shared, pieces, mailboxes, mailbox + k, message + done + 1, FORM, TILING)
                if not TILING.early:
                    fetched = fetch(following, at_following, sequences, saved, gradients, FORM)
                store_pre_gradients(d_pre, tile, place, gradients, FORM)
                d_states, totals = d_states[1:] + (d_state,), add_each(totals, d_pre + d_peep)
            message += needed

            for n in gl.static_range(TILING.tiles):
                last = _inbox(mailboxes, mailbox + n, message, TILING)
                dh = _collect(last, peek(last, TILING.chunks, WORD), partials, cell, TILING)
                store_state(d_initial, add_to(d_states[n], 0, dh), tiles[n], batch, sequences.order, FORM)
                if sequences.lengths is not None and sequences.offsets is None:
                    for time in range(needed, steps):
                        padding = locate(tiles[n], time, sequences, batch)
                        store_pre_gradients(zeros(tiles[n], FORM.slots), tiles[n], padding, gradients, FORM)
            message += 1
        if gradients.vectors is not None:
            store_vector_gradients(totals[: FORM.slots], totals[FORM.slots :], own_rows, gradients, False, FORM)
