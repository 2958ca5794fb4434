"""A layer's whole backward pass through time in one launch, with W_hh in registers.

A block holds the same rows of W_hh as in the forward pass, transposed. A step is

    dh -> cell gradient -> shared memory -> W_hh[own rows]^T @ d_pre -> shared memory -> dh

Where several blocks share the layer, that product is a partial sum for every unit. Each block sends the others
their parts and adds up those it receives: a quarter of what receiving the LSTM's gate gradients would take.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .arguments import Gradients, Parameters, Saved, Sequences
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
from .step_backward import add_to, fetch, retreat, store_pre_gradients, store_vector_gradients
from .tiles import (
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


@gluon.constexpr_function
def _part_scale(packed: bool, blocks: int) -> float:
    """A part is about sqrt(blocks) times smaller than the sum. Scaled up, it underflows float16 no sooner."""
    return 2.0 ** (blocks.bit_length() // 2) if packed else 1.0


@gluon.jit
def _send_part(
    part: gl.tensor, CHUNK: gl.constexpr, mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, P: gl.constexpr
) -> None:
    """A message is [receiver, sender, units, samples], so that a warp's stores and its loads are both contiguous."""
    size: gl.constexpr = P.chunks * CHUNK_VALUES
    unit, sample = indices(P.chunk, P.samples, gl.SliceLayout(0, part.type.layout))
    at = slot(mailboxes, mailbox, message, P.blocks * size) + gl.program_id(0) % P.blocks * (P.units * P.samples)
    at += unit // P.units * size + unit % P.units * P.samples + sample
    at += CHUNK * (P.chunk // P.units) * size
    part *= _part_scale(P.packed, P.blocks)
    send(at[None, :, :], part, (CHUNK * P.chunk + unit < P.blocks * P.units)[None, :, :], message, 2)


@gluon.jit
def _inbox(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, P: gl.constexpr) -> Inbox:
    size: gl.constexpr = P.chunks * CHUNK_VALUES
    row, sample = indices(P.chunk, P.samples, gl.BlockedLayout([1, 4], [16, 2], [P.warps, 1], [1, 0]))
    at = slot(mailboxes, mailbox, message, P.blocks * size) + gl.program_id(0) % P.blocks * size
    return open_inbox(at + (row * P.samples + sample), gl.cdiv(P.blocks * P.units - row, P.chunk), message)


@gluon.jit
def _collect(
    own: gl.tensor,
    peeked: gl.tuple,
    partial: gl.shared_memory_descriptor,
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    message: gl.tensor,
    cell: gl.constexpr,
    P: gl.constexpr,
) -> gl.tensor:
    """The recurrent part of dh for the block's units. A block that is alone has it in `own`."""
    if P.blocks > 1:
        inbox = _inbox(mailboxes, mailbox, message, P)
        chunks = receive(inbox, peeked if len(peeked) > 0 else peek(inbox, P.chunks))
        total = chunks[0].to(gl.float32)
        for chunk in gl.static_range(1, P.chunks):
            total += chunks[chunk].to(gl.float32)
        parts = total.reshape(P.chunk // P.units, P.units, P.samples)
    else:
        parts = own
    partial.store(parts.permute(0, 2, 1))
    return add_parts(partial, cell) * (1 / _part_scale(P.packed, P.blocks))


@gluon.jit
def _multiply(
    d_pre: gl.tuple,
    weights: gl.tuple,
    buffers: gl.tuple,
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    message: gl.tensor,
    stored: gl.constexpr,
    P: gl.constexpr,
) -> gl.tensor:
    """Sends each chunk of the product as soon as it is ready. A block that is alone returns its only one."""
    operands, factors = buffers
    pieces, w_unscale = weights
    mma: gl.constexpr = mma_layout(P.backward_splits, P.warps)
    d_pre, unscale = round_operands(d_pre, stored)
    for gate in gl.static_range(len(operands)):
        operands[gate].store(as_right_operand(d_pre[gate], P.backward_splits))
    if stored == gl.float32:
        factors.store(unscale)
        unscale = factors.load(gl.SliceLayout(0, gl.SliceLayout(1, mma)))[None, :][:, None, :]
    d_pre = [operand.load(gl.DotOperandLayout(1, mma, 2)) for operand in operands]
    for chunk in gl.static_range(P.chunks):
        part = gl.zeros((P.backward_splits, P.chunk, P.samples), gl.float32, mma)
        for gate in gl.static_range(len(operands)):
            part = mma_v2(pieces[chunk * len(operands) + gate], d_pre[gate], part)
        if stored == gl.float32:
            part = part * w_unscale * unscale  # one after the other: their product may underflow
        if P.blocks > 1:
            _send_part(part, chunk, mailboxes, mailbox, message, P)
    return part


@gluon.jit(do_not_specialize=["first_direction", "steps", "batch"])
def resident_backward(
    first_direction: gl.int32,
    steps: gl.int32,
    batch: gl.int32,
    parameters: Parameters,
    sequences: Sequences,
    d_final: gl.tuple,
    d_initial: gl.tuple,
    saved: Saved,
    gradients: Gradients,
    mailboxes: gl.tensor,
    F: gl.constexpr,
    P: gl.constexpr,
) -> None:
    """The grid is that of `resident_forward`."""
    stored: gl.constexpr = gradients.pre.dtype.element_ty
    SPLITS: gl.constexpr = P.backward_splits
    PARTS: gl.constexpr = SPLITS * P.chunk // P.units
    cell: gl.constexpr = gl.SliceLayout(0, summing_layout(PARTS, P.samples, P.units, P.warps))
    group, groups = gl.program_id(0) // P.blocks, gl.num_programs(0) // P.blocks
    unit0, direction = gl.program_id(0) % P.blocks * P.units, first_direction + gl.program_id(1)
    mailbox = (group * F.directions + direction) * P.tiles
    sample, unit = indices(P.samples, P.units, cell)
    unit += unit0

    weights = hold_weights(of_direction(parameters.w_hh, direction), unit0, SPLITS, True, F, P)
    vectors = load_vectors(parameters, direction, unit, F)
    operands = allocate_operands(F.gates, stored, SPLITS, P.units, P)
    factors = gl.allocate_shared_memory(gl.float32, (P.samples,), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers = (operands, factors)
    partial = allocate_partials(1, PARTS, P)[0]

    # Each thread sums the vectors' gradients over all its steps and tiles, into one row of `gradients.vectors`.
    own_rows = Tile(direction, group.to(gl.int64) * P.samples, sample, unit, (sample >= 0) & (unit < F.hidden), sample)
    totals = zeros(own_rows, F.slots + F.peepholes)

    message = 0
    for first in range(group * P.tiles * P.samples, batch, groups * P.tiles * P.samples):
        tiles, needed = make_tiles(direction, first, sample, unit, sequences, steps, batch, F, P)
        d_states = [load_state(d_final, each, batch, F) for each in tiles]
        product = gl.zeros((SPLITS, P.chunk, P.samples), gl.float32, mma_layout(SPLITS, P.warps))
        if P.blocks > 1:
            for n in gl.static_range(P.tiles):
                for chunk in gl.static_range(P.chunks):
                    _send_part(product, chunk, mailboxes, mailbox + n, message, P)
        peeked = peek(_inbox(mailboxes, mailbox, message, P), P.chunks) if P.early else ()

        barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
        for turn in range(needed * P.tiles):
            done, k = turn // P.tiles, turn % P.tiles
            step, tile = needed - 1 - done, tile_at_turn(tiles, k, sequences, steps, batch, F, P)
            place = locate(tile, time_of(step, needed, tile, F), sequences, batch)
            fetched = fetch(tile, place, saved, gradients, load_each, F)
            dh = _collect(product, peeked, partial, mailboxes, mailbox + k, message + done, cell, P)
            if P.early:
                coming = _inbox(mailboxes, mailbox + (turn + 1) % P.tiles, message + (turn + 1) // P.tiles, P)
                peeked = peek(coming, P.chunks)
            d_pre, d_peep, d_state = retreat(fetched, vectors, add_to(d_states[0], 0, dh), tile, place, sequences, F)
            recurrent = recurrent_slots(d_pre, F)
            if sequences.reset is not None:
                recurrent = keep_where(~place.reset, recurrent)
            product = _multiply(recurrent, weights, buffers, mailboxes, mailbox + k, message + done + 1, stored, P)
            store_pre_gradients(d_pre, tile, place, gradients, F)
            if P.ahead > 0:
                soon = locate(tile, time_of(gl.maximum(step - P.ahead, 0), needed, tile, F), sequences, batch)
                fetch(tile, soon, saved, gradients, prefetch_each, F)
            d_states, totals = d_states[1:] + (d_state,), add_each(totals, d_pre + d_peep)
        message += needed

        for n in gl.static_range(P.tiles):
            dh = _collect(product, (), partial, mailboxes, mailbox + n, message, cell, P)
            store_state(d_initial, add_to(d_states[n], 0, dh), tiles[n], batch, F)
            if sequences.lengths is not None and sequences.offsets is None:
                for time in range(needed, steps):
                    padding = locate(tiles[n], time, sequences, batch)
                    store_pre_gradients(zeros(tiles[n], F.slots), tiles[n], padding, gradients, F)
        message += 1
    if gradients.vectors is not None:
        store_vector_gradients(totals[: F.slots], totals[F.slots :], own_rows, gradients, False, F)
