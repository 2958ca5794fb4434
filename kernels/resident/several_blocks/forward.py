"""A layer's whole forward pass in one launch, with W_hh in the registers of several blocks.

A block owns some hidden units, with all their gates, for a tile of samples. A step is

    all of h -> W_hh[own rows] @ h -> partial sums in shared memory -> cell update -> own h -> the other blocks

LINK carries h between the blocks: it is `through_l2.py` or `within_cluster.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....call import Sequences
from ....definitions.cell import Weights
from ...buffers import Outputs, Saved
from ...step.forward import record, step_forward
from ...step.tiles import load_state, load_vectors, locate, of_direction, store_state, zeros
from ...triton_internals import barrier
from ..common import indices, own_direction
from ..reading_ahead import await_input, load_input, prefetch_input, set_aside, take_up
from .operands import Received, mma_layout
from .partial_sums import add_parts, allocate_partials, cell_layout
from .through_l2 import reads_directly
from .turns import at_turn, make_tiles, samples_in_use
from .weights import hold_weights, piece_of


@gluon.jit
def _multiply(
    h: Received, weights: gl.tuple, partials: gl.tuple, cell: gl.constexpr, FORM: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """Each gate's recurrent part for the block's units."""
    held, w_unscale = weights
    mma: gl.constexpr = mma_layout(TILING.splits, TILING.warps)
    nothing = gl.zeros((TILING.splits, TILING.units, TILING.samples), gl.float32, mma)
    factors = [(each * w_unscale)[:, None, :] for each in h.of_warps]
    parts = ()
    for gate in gl.static_range(FORM.gates):
        part = nothing
        for chunk in gl.static_range(TILING.chunks):
            w = piece_of(held, chunk * FORM.gates + gate, TILING.splits, TILING)
            if len(factors) > 1:
                scaled = mma_v2(w, h.chunks[chunk], nothing) * factors[chunk]
                part = part + scaled if chunk > 0 else scaled
            else:
                part = mma_v2(w, h.chunks[chunk], part)
        parts += ((part * factors[0] if len(factors) == 1 else part).permute(0, 2, 1),)
    products = add_parts(parts, partials, cell, TILING)
    if len(h.of_samples) > 0:
        factor = gl.convert_layout(h.of_samples[0] * w_unscale, gl.SliceLayout(1, cell), assert_trivial=True)[:, None]
        products = [product * factor for product in products]
    return products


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
    LINK: gl.constexpr,
) -> None:
    """The grid is (groups * blocks, directions). A group's blocks share the units of the same samples."""
    TILES: gl.constexpr = TILING.tiles
    cell: gl.constexpr = cell_layout(TILING.splits, TILING.units)
    for later_direction in range(FORM.directions if TILING.directions_in_turn else 1):
        direction = own_direction(FORM) + later_direction
        group, groups = gl.program_id(0) // TILING.blocks, gl.num_programs(0) // TILING.blocks
        unit0, used = gl.program_id(0) % TILING.blocks * TILING.units, samples_in_use(batch, groups, TILING)
        sample, unit = indices(TILING.samples, TILING.units, cell)
        unit += unit0

        held = hold_weights(of_direction(weights.w_hh, direction), unit0, TILING.splits, False, FORM, TILING)
        vectors = load_vectors(weights, direction, unit, FORM)
        link = LINK.open_link(mailboxes, (group * FORM.directions + direction) * TILES, used, False, FORM, TILING)
        partials = allocate_partials(FORM.gates, TILING.splits, TILING)

        message = 0
        for first in range(group * TILES * used, batch, groups * TILES * used):
            tiles, needed = make_tiles(direction, first, used, sample, unit, sequences, steps, batch, FORM, TILING)
            states = [load_state(initial, each, batch, sequences.order, FORM) for each in tiles]
            for n in gl.static_range(TILES):
                LINK.send_h(link, states[n][0], n, message, FORM, TILING)
            if TILING.peeks != "":
                peeked = LINK.peek(link, 0, message, False, TILING)
            opening, at_opening = at_turn(0, needed, tiles, used, sequences, steps, batch, False, FORM, TILING)
            first_x = load_input(projected, opening, at_opening, FORM)
            x = set_aside(first_x)

            barrier()  # or the compiler puts one inside the time loop, for the sake of the code before it
            for turn in range(needed * TILES):  # one tile's h travels while the block works on the others
                step, k = turn // TILES, turn % TILES
                tile, place = at_turn(turn, needed, tiles, used, sequences, steps, batch, False, FORM, TILING)
                coming, at_coming = at_turn(turn + 1, needed, tiles, used, sequences, steps, batch, False, FORM, TILING)
                if TILING.in_cluster or reads_directly(TILING):
                    barrier()  # the last turn's partial sums have been read: better to learn that before the wait
                from_input = take_up(await_input(x, projected, tile, place, FORM, TILING), first_x)
                if TILING.peeks == "":
                    peeked = LINK.peek(link, k, message + step, False, TILING)
                h = LINK.receive_h(link, k, message + step, peeked, FORM, TILING)
                if TILING.loads_first:  # after the barrier, which would wait for these loads to be issued
                    x = set_aside(load_input(projected, coming, at_coming, FORM))
                if TILING.peeks == "before the product":
                    peeked = LINK.peek(link, (turn + 1) % TILES, message + (turn + 1) // TILES, False, TILING)
                products = _multiply(h, held, partials, cell, FORM, TILING)
                if TILING.peeks == "after the product":
                    peeked = LINK.peek(link, (turn + 1) % TILES, message + (turn + 1) // TILES, False, TILING)
                state, values = step_forward(from_input, products, vectors, states[0], place, sequences, FORM)
                LINK.send_h(link, state[0], k, message + step + 1, FORM, TILING)
                if not TILING.loads_first:
                    x = set_aside(load_input(projected, coming, at_coming, FORM))
                record(values, tile, place, sequences, outputs, saved, FORM)
                if TILING.ahead > 0:
                    soon = turn + (1 + TILING.ahead) * TILES
                    at_soon = at_turn(soon, needed, tiles, used, sequences, steps, batch, False, FORM, TILING)[1]
                    prefetch_input(projected, tile, at_soon, FORM)
                states = states[1:] + (state,)
            message += needed

            for n in gl.static_range(TILES):
                store_state(final, states[n], tiles[n], batch, sequences.order, FORM)
                if sequences.lengths is not None and sequences.offsets is None:
                    nothing = zeros(tiles[n], FORM.states)
                    blank = (zeros(tiles[n], FORM.slots), nothing, nothing, zeros(tiles[n], FORM.gates))
                    for time in range(needed, steps):
                        padding = locate(tiles[n], time, sequences, batch)
                        record(blank, tiles[n], padding, sequences, outputs, saved, FORM)
                if TILING.in_cluster or first + groups * TILES * used < batch:  # sends and receives must alternate
                    LINK.receive_h(link, n, message, LINK.peek(link, n, message, False, TILING), FORM, TILING)
                    barrier()  # a warp may have heard from only some of the blocks
            message += 1
        LINK.close_link()
