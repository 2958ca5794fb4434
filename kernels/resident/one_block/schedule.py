"""A block's samples and steps, and the places that it reads ahead from."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....call import Sequences
from ...step.tiles import Place, Tile, locate, make_tile, time_of
from ..common import indices, own_direction


@gluon.jit
def own_tile(
    layout: gl.constexpr,
    sequences: Sequences,
    steps: gl.tensor,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The block's tile, and the number of steps that any of its samples needs. The grid is (tiles, directions)."""
    sample, unit = indices(TILING.samples, TILING.units, layout)
    first = gl.program_id(0) * TILING.samples
    tile = make_tile(own_direction(FORM), first, sample, unit, sequences, steps, batch, FORM)
    if sequences.lengths is not None:
        steps = gl.maximum(gl.max(gl.max(tile.length, 1), 0), 1)  # so that there is a step to read ahead
        # The same in every lane already, but only this tells ptxas, which then knows that the loop cannot diverge.
        steps = gl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, 0xFFFFFFFF;", "=r,r", [steps], gl.int32, False, 1)
    return tile, steps


@gluon.jit
def place_of(
    step: gl.tensor, needed: gl.tensor, tile: Tile, sequences: Sequences, batch: gl.tensor, FORM: gl.constexpr
) -> Place:
    return locate(tile, time_of(step, needed, tile, FORM), sequences, batch)


@gluon.jit
def _place_from(
    place: Place,
    step: gl.tensor,
    DISTANCE: gl.constexpr,
    needed: gl.tensor,
    tile: Tile,
    sequences: Sequences,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> Place:
    """DISTANCE steps on from `place`, which is that of `step`. Beyond either end there is nothing to read or write."""
    step += DISTANCE
    is_step = (step >= 0) & (step < needed)
    found = place_of(gl.where(is_step, step, 0), needed, tile, sequences, batch, FORM)
    time, row = found.time, found.row
    # So that the compiler advances each address by a sum, without 64-bit products. In a wavefront those sums would come
    # after the wait for the input, where nothing hides them.
    if sequences.offsets is None and TILING.layers == 1:
        later = gl.to_tensor(time_of(DISTANCE, 1, tile, FORM)).to(gl.int64)  # of one step, the reverse is the negative
        time, row = place.time + later, place.row + later * batch
    return Place(time, row, found.exists & is_step, found.active & is_step, found.reset)


@gluon.jit
def places_ahead(
    place: Place,
    step: gl.tensor,
    SIGN: gl.constexpr,
    needed: gl.tensor,
    tile: Tile,
    sequences: Sequences,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The places that `step` loads from and prefetches, in a loop that counts in steps of SIGN."""
    coming = _place_from(place, step, SIGN, needed, tile, sequences, batch, FORM, TILING)
    return coming, _place_from(place, step, SIGN * (1 + TILING.ahead), needed, tile, sequences, batch, FORM, TILING)


@gluon.jit
def look_ahead(
    known: gl.tuple,
    place: Place,
    step: gl.tensor,
    SIGN: gl.constexpr,
    needed: gl.tensor,
    tile: Tile,
    sequences: Sequences,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """`places_ahead`, and the next step's `known`. Packed rows are read from memory, so they are found a step early."""
    if sequences.offsets is None:
        coming, soon = places_ahead(place, step, SIGN, needed, tile, sequences, batch, FORM, TILING)
    else:
        coming, soon = known
        known = places_ahead(coming, step + SIGN, SIGN, needed, tile, sequences, batch, FORM, TILING)
    return coming, soon, known
