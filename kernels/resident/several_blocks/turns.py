"""The tiles of samples that a block takes turns on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....call import Sequences
from ...step.tiles import locate, make_tile, time_of
from ..common import largest_of_all


@gluon.jit
def make_tiles(
    direction: gl.tensor,
    first: gl.tensor,
    sample: gl.tensor,
    unit: gl.tensor,
    sequences: Sequences,
    steps: gl.tensor,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The tiles that a block takes turns on, and the number of steps that any of their samples needs."""
    starts = (first, first + TILING.samples, first + 2 * TILING.samples, first + 3 * TILING.samples)
    tiles = [
        make_tile(direction, start, sample, unit, sequences, steps, batch, FORM) for start in starts[: TILING.tiles]
    ]
    if sequences.lengths is not None:
        steps = largest_of_all([tile.length for tile in tiles])
    return tiles, steps


@gluon.jit
def at_turn(
    turn: gl.tensor,
    needed: gl.tensor,
    tiles: gl.tuple,
    sequences: Sequences,
    steps: gl.tensor,
    batch: gl.tensor,
    BACKWARD: gl.constexpr,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """That turn's tile and place. Past the `needed` steps, the last step's.

    Worked out anew: unrolling the turns would keep every tile's addresses in registers.
    """
    tile, done = tiles[0], gl.maximum(gl.minimum(turn // TILING.tiles, needed - 1), 0)
    if TILING.tiles > 1:
        first = tile.first.to(gl.int32) + turn % TILING.tiles * TILING.samples
        tile = make_tile(tile.direction, first, tile.sample, tile.unit, sequences, steps, batch, FORM)
    time = gl.maximum(time_of(needed - 1 - done if BACKWARD else done, needed, tile, FORM), 0)
    return tile, locate(tile, time, sequences, batch)
