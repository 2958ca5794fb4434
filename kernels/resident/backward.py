"""A layer's whole backward pass through time in one launch, with W_hh in registers.

A block holds the same rows of W_hh as in the forward pass, transposed. A step is

    dh -> cell gradient -> shared memory -> W_hh[own rows]^T @ d_pre -> shared memory -> dh

Where several blocks share the layer, that product is a partial sum for every unit. Each block sends the others
their parts and adds up those it receives: a quarter of what receiving the LSTM's gate gradients would take.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Saved
from ..step.arguments import Gradients
from ..step.backward import add_to, fetch, step_backward, store_pre_gradients, store_vector_gradients
from ..step.tiles import (
    Tile,
    add_each,
    keep_where,
    load_each,
    load_state,
    load_vectors,
    locate,
    of_direction,
    recurrent_slots,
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
    send(at[None, :, :], part, (CHUNK * TILING.chunk + unit < TILING.blocks * TILING.units)[None, :, :], message, 2)


@gluon.jit
def _inbox(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> Inbox:
    size: gl.constexpr = TILING.chunks * CHUNK_VALUES
    row, sample = indices(TILING.chunk, TILING.samples, gl.BlockedLayout([1, 4], [16, 2], [TILING.warps, 1], [1, 0]))
    at = slot(mailboxes, mailbox, message, TILING.blocks * size) + gl.program_id(0) % TILING.blocks * size
    return open_inbox(
        at + (row * TILING.samples + sample), gl.cdiv(TILING.blocks * TILING.units - row, TILING.chunk), message
    )


@gluon.jit
def _collect(
    own: gl.tensor,
    peeked: gl.tuple,
    partial: gl.shared_memory_descriptor,
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    message: gl.tensor,
    cell: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tensor:
    """The recurrent part of dh for the block's units. A block that is alone has it in `own`."""
    if TILING.blocks > 1:
        inbox = _inbox(mailboxes, mailbox, message, TILING)
        chunks = receive(inbox, peeked if len(peeked) > 0 else peek(inbox, TILING.chunks))
        total = chunks[0]
        for chunk in gl.static_range(1, TILING.chunks):
            total += chunks[chunk]
        parts = total.reshape(TILING.chunk // TILING.units, TILING.units, TILING.samples)
    else:
        parts = own
    partial.store(parts.permute(0, 2, 1))
    return add_parts(partial, cell)


@gluon.jit
def _multiply(
    d_pre: gl.tuple,
    held: gl.tuple,
    buffers: gl.tuple,
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    message: gl.tensor,
    stored: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tensor:
    """Sends each chunk of the product as soon as it is ready. A block that is alone returns its only one."""
    operands, factors = buffers
    pieces, w_unscale = held
    mma: gl.constexpr = mma_layout(TILING.backward_splits, TILING.warps)
    d_pre, unscale = round_operands(d_pre, stored)
    for gate in gl.static_range(len(operands)):
        operands[gate].store(as_right_operand(d_pre[gate], TILING.backward_splits))
    if stored == gl.float32:
        factors.store(unscale)
        unscale = factors.load(gl.SliceLayout(0, gl.SliceLayout(1, mma)))[None, :][:, None, :]
    d_pre = [operand.load(gl.DotOperandLayout(1, mma, 2)) for operand in operands]
    for chunk in gl.static_range(TILING.chunks):
        part = gl.zeros((TILING.backward_splits, TILING.chunk, TILING.samples), gl.float32, mma)
        for gate in gl.static_range(len(operands)):
            part = mma_v2(pieces[chunk * len(operands) + gate], d_pre[gate], part)
        if stored == gl.float32:
            part = part * w_unscale * unscale  # one after the other: their product may underflow
        if TILING.blocks > 1:
            _send_part(part, chunk, mailboxes, mailbox, message, TILING)
    return part


@gluon.jit
def _run_direction(
    direction: gl.tensor,
    steps: gl.tensor,
    batch: gl.tensor,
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
    SPLITS: gl.constexpr = TILING.backward_splits
    PARTS: gl.constexpr = SPLITS * TILING.chunk // TILING.units
    cell: gl.constexpr = gl.SliceLayout(0, summing_layout(PARTS, TILING.samples, TILING.units, TILING.warps))
    group, groups = gl.program_id(0) // TILING.blocks, gl.num_programs(0) // TILING.blocks
    unit0 = gl.program_id(0) % TILING.blocks * TILING.units
    mailbox = (group * FORM.directions + direction) * TILING.tiles
    sample, unit = indices(TILING.samples, TILING.units, cell)
    unit += unit0

    held = hold_weights(of_direction(weights.w_hh, direction), unit0, SPLITS, True, FORM, TILING)
    vectors = load_vectors(weights, direction, unit, FORM)
    operands = allocate_operands(FORM.gates, FORM.dtype, SPLITS, TILING.units, TILING)
    factors = gl.allocate_shared_memory(gl.float32, (TILING.samples,), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers = (operands, factors)
    partial = allocate_partials(1, PARTS, TILING)[0]

    # Each thread sums the vectors' gradients over all its steps and tiles, into one row of `gradients.vectors`.
    own_rows = Tile(
        direction, group.to(gl.int64) * TILING.samples, sample, unit, (sample >= 0) & (unit < FORM.hidden), sample
    )
    totals = zeros(own_rows, FORM.slots + FORM.peepholes)

    message = 0
    for first in range(group * TILING.tiles * TILING.samples, batch, groups * TILING.tiles * TILING.samples):
        tiles, needed = make_tiles(direction, first, sample, unit, sequences, steps, batch, FORM, TILING)
        d_states = [load_state(d_final, each, batch, sequences.order, FORM) for each in tiles]
        product = gl.zeros((SPLITS, TILING.chunk, TILING.samples), gl.float32, mma_layout(SPLITS, TILING.warps))
        if TILING.blocks > 1:
            for n in gl.static_range(TILING.tiles):
                for chunk in gl.static_range(TILING.chunks):
                    _send_part(product, chunk, mailboxes, mailbox + n, message, TILING)
        peeked = peek(_inbox(mailboxes, mailbox, message, TILING), TILING.chunks) if TILING.early else ()

        barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
        for turn in range(needed * TILING.tiles):
            done, k = turn // TILING.tiles, turn % TILING.tiles
            step, tile = needed - 1 - done, tile_at_turn(tiles, k, sequences, steps, batch, FORM, TILING)
            place = locate(tile, time_of(step, needed, tile, FORM), sequences, batch)
            fetched = fetch(tile, place, sequences, saved, gradients, load_each, FORM)
            dh = _collect(product, peeked, partial, mailboxes, mailbox + k, message + done, cell, TILING)
            if TILING.early:
                coming = _inbox(
                    mailboxes, mailbox + (turn + 1) % TILING.tiles, message + (turn + 1) // TILING.tiles, TILING
                )
                peeked = peek(coming, TILING.chunks)
            d_pre, d_peep, d_state = step_backward(
                fetched, vectors, add_to(d_states[0], 0, dh), tile, place, sequences, FORM
            )
            recurrent = recurrent_slots(d_pre, FORM)
            if sequences.reset is not None:
                recurrent = keep_where(~place.reset, recurrent)
            product = _multiply(
                recurrent, held, buffers, mailboxes, mailbox + k, message + done + 1, FORM.dtype, TILING
            )
            store_pre_gradients(d_pre, tile, place, gradients, FORM)
            if TILING.ahead > 0:
                soon = locate(tile, time_of(gl.maximum(step - TILING.ahead, 0), needed, tile, FORM), sequences, batch)
                fetch(tile, soon, sequences, saved, gradients, prefetch_each, FORM)
            d_states, totals = d_states[1:] + (d_state,), add_each(totals, d_pre + d_peep)
        message += needed

        for n in gl.static_range(TILING.tiles):
            dh = _collect(product, (), partial, mailboxes, mailbox + n, message, cell, TILING)
            store_state(d_initial, add_to(d_states[n], 0, dh), tiles[n], batch, sequences.order, FORM)
            if sequences.lengths is not None and sequences.offsets is None:
                for time in range(needed, steps):
                    padding = locate(tiles[n], time, sequences, batch)
                    store_pre_gradients(zeros(tiles[n], FORM.slots), tiles[n], padding, gradients, FORM)
        message += 1
    if gradients.vectors is not None:
        store_vector_gradients(totals[: FORM.slots], totals[FORM.slots :], own_rows, gradients, False, FORM)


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
    if TILING.directions_in_turn:
        for direction in range(FORM.directions):
            _run_direction(
                direction,
                steps,
                batch,
                weights,
                sequences,
                d_final,
                d_initial,
                saved,
                gradients,
                mailboxes,
                FORM,
                TILING,
            )
    else:
        _run_direction(
            gl.program_id(1),
            steps,
            batch,
            weights,
            sequences,
            d_final,
            d_initial,
            saved,
            gradients,
            mailboxes,
            FORM,
            TILING,
        )
