"""A layer's whole backward pass through time in one launch, with W_hh in the registers of several blocks.

A block holds the same rows of W_hh as in the forward pass, transposed. A step is

    dh -> cell gradient -> shared memory -> W_hh[own rows]^T @ d_pre -> the other blocks -> dh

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
from ..common import indices, own_direction
from ..reading_ahead import await_gradient, prefetch_saved, set_aside, start_fetch, take_up
from .operands import allocate_operands, as_right_operand, mma_layout, right_layout, round_operands
from .partial_sums import cell_layout
from .turns import at_turn, before_waiting, make_tiles, samples_in_use
from .weights import hold_weights, piece_of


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
    held: gl.tuple,
    link: gl.tuple,
    tile: gl.tensor,
    message: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
    LINK: gl.constexpr,
) -> None:
    """Sends each chunk of the product as soon as it is ready."""
    d_pre, unscale = shared
    for chunk in gl.static_range(TILING.chunks):
        part = gl.zeros((1, TILING.chunk, TILING.samples), gl.float32, mma_layout(1, TILING.warps))
        for gate in gl.static_range(FORM.gates):
            part = mma_v2(piece_of(held, chunk * FORM.gates + gate, 1, TILING), d_pre[gate], part)
        LINK.send_dh(link, part * unscale if FORM.dtype == gl.float32 else part, chunk, tile, message, TILING)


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
    LINK: gl.constexpr,
) -> None:
    """The grid and LINK are those of `resident_forward`."""
    TILES: gl.constexpr = TILING.tiles
    cell: gl.constexpr = cell_layout(TILING.chunk // TILING.units, TILING.units)
    for later_direction in range(FORM.directions if TILING.directions_in_turn else 1):
        direction = own_direction(FORM) + later_direction
        group, groups = gl.program_id(0) // TILING.blocks, gl.num_programs(0) // TILING.blocks
        unit0, used = gl.program_id(0) % TILING.blocks * TILING.units, samples_in_use(batch, groups, TILING)
        sample, unit = indices(TILING.samples, TILING.units, cell)
        unit += unit0

        held, w_unscale = hold_weights(of_direction(weights.w_hh, direction), unit0, 1, True, FORM, TILING)
        vectors = load_vectors(weights, direction, unit, FORM)
        operands = allocate_operands(FORM.gates, FORM.dtype, 1, TILING.units, TILING)
        factors = gl.allocate_shared_memory(gl.float32, (TILING.samples,), gl.SwizzledSharedLayout(1, 1, 1, [0]))
        link = LINK.open_link(mailboxes, (group * FORM.directions + direction) * TILES, used, True, FORM, TILING)

        # Each thread sums the vectors' gradients over all its steps and tiles, into one row of `gradients.vectors`.
        every_row = (sample >= 0) & (unit < FORM.hidden)
        own_rows = Tile(direction, group.to(gl.int64) * TILING.samples, sample, unit, every_row, sample)
        totals = zeros(own_rows, FORM.slots + FORM.peepholes)

        message = 0
        for first in range(group * TILES * used, batch, groups * TILES * used):
            tiles, needed = make_tiles(direction, first, used, sample, unit, sequences, steps, batch, FORM, TILING)
            d_states = [load_state(d_final, each, batch, sequences.order, FORM) for each in tiles]
            nothing = gl.zeros((1, TILING.chunk, TILING.samples), gl.float32, mma_layout(1, TILING.warps))
            for n in gl.static_range(TILES):
                for chunk in gl.static_range(TILING.chunks):
                    LINK.send_dh(link, nothing, chunk, n, message, TILING)
            if TILING.peeks != "":
                peeked = LINK.peek(link, 0, message, True, TILING)
            opening, at_opening = at_turn(0, needed, tiles, used, sequences, steps, batch, True, FORM, TILING)
            first_fetched = fetch(opening, at_opening, sequences, saved, gradients, FORM)
            waiting = [set_aside(each) for each in first_fetched]

            barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
            for turn in range(needed * TILES):
                done, k = turn // TILES, turn % TILES
                tile, place = at_turn(turn, needed, tiles, used, sequences, steps, batch, True, FORM, TILING)
                coming, at_coming = at_turn(turn + 1, needed, tiles, used, sequences, steps, batch, True, FORM, TILING)
                arrived = await_gradient(waiting, tile, place, sequences, gradients, FORM, TILING)
                fetched = [take_up(arrived[n], first_fetched[n]) for n in (0, 1, 2, 3)]
                if TILING.in_cluster:
                    barrier()  # the last turn's operands have been read: better to learn that before the wait
                # The activations do not depend on dh, so the call below reuses this one's. A sum may be sent only once.
                if TILES == 1 and FORM.exchanged == 0:
                    before_waiting(step_backward(fetched, vectors, d_states[0], tile, place, sequences, FORM)[0])
                if TILING.peeks == "":
                    peeked = LINK.peek(link, k, message + done, True, TILING)
                d_after = add_to(d_states[0], 0, LINK.receive_dh(link, k, message + done, peeked, cell, TILING))
                d_pre, d_peep, d_state = step_backward(fetched, vectors, d_after, tile, place, sequences, FORM)
                recurrent = recurrent_slots(d_pre, FORM)
                if sequences.reset is not None:
                    recurrent = keep_where(~place.reset, recurrent)
                shared = _share(recurrent, w_unscale, (operands, factors), FORM, TILING)
                if TILING.loads_first:
                    waiting = start_fetch(coming, at_coming, sequences, saved, gradients, FORM)
                if TILING.peeks == "before the product":
                    peeked = LINK.peek(link, (turn + 1) % TILES, message + (turn + 1) // TILES, True, TILING)
                _multiply_and_send(shared, held, link, k, message + done + 1, FORM, TILING, LINK)
                if TILING.peeks == "after the product":
                    peeked = LINK.peek(link, (turn + 1) % TILES, message + (turn + 1) // TILES, True, TILING)
                if not TILING.loads_first:
                    waiting = start_fetch(coming, at_coming, sequences, saved, gradients, FORM)
                store_pre_gradients(d_pre, tile, place, gradients, FORM)
                if TILING.ahead > 0:
                    soon = turn + (1 + TILING.ahead) * TILES
                    at_soon = at_turn(soon, needed, tiles, used, sequences, steps, batch, True, FORM, TILING)[1]
                    prefetch_saved(tile, at_soon, sequences, saved, gradients, FORM)
                d_states, totals = d_states[1:] + (d_state,), add_each(totals, d_pre + d_peep)
            message += needed

            for n in gl.static_range(TILES):
                dh = LINK.receive_dh(link, n, message, LINK.peek(link, n, message, True, TILING), cell, TILING)
                store_state(d_initial, add_to(d_states[n], 0, dh), tiles[n], batch, sequences.order, FORM)
                if sequences.lengths is not None and sequences.offsets is None:
                    for time in range(needed, steps):
                        padding = locate(tiles[n], time, sequences, batch)
                        store_pre_gradients(zeros(tiles[n], FORM.slots), tiles[n], padding, gradients, FORM)
            barrier()  # between reading a message and sending the next
            message += 1
        LINK.close_link()
        if gradients.vectors is not None:
            store_vector_gradients(totals[: FORM.slots], totals[FORM.slots :], own_rows, gradients, False, FORM)
