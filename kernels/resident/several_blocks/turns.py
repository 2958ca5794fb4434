"""The tiles of samples that a block takes turns on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....call import Sequences
from ...step.tiles import locate, make_tile, time_of
from ..common import largest_of_all


@gluon.jit
def samples_in_use(batch: gl.tensor, groups: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """Of a tile's eight. A message within a cluster takes time by the byte, so there the batch is spread evenly."""
    used = gl.to_tensor(TILING.samples)
    if TILING.in_cluster:
        tiles = groups * TILING.tiles
        used = gl.cdiv(batch, gl.cdiv(batch, tiles * TILING.samples) * tiles)
    return used


@gluon.jit
def _end_of_tile(first: gl.tensor, used: gl.tensor, batch: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    return gl.minimum(first + used, batch) if TILING.in_cluster else batch


@gluon.jit
def make_tiles(
    direction: gl.tensor,
    first: gl.tensor,
    used: gl.tensor,
    sample: gl.tensor,
    unit: gl.tensor,
    sequences: Sequences,
    steps: gl.tensor,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The tiles that a block takes turns on, and the number of steps that any of their samples needs."""
    starts = (first, first + used, first + 2 * used, first + 3 * used)
    tiles = [
        make_tile(direction, start, sample, unit, sequences, steps, _end_of_tile(start, used, batch, TILING), FORM)
        for start in starts[: TILING.tiles]
    ]
    if sequences.lengths is not None:
        steps = largest_of_all([tile.length for tile in tiles])
    return tiles, steps


@gluon.jit
def at_turn(
    turn: gl.tensor,
    needed: gl.tensor,
    tiles: gl.tuple,
    used: gl.tensor,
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
        first = tile.first.to(gl.int32) + turn % TILING.tiles * used
        end = _end_of_tile(first, used, batch, TILING)
        tile = make_tile(tile.direction, first, tile.sample, tile.unit, sequences, steps, end, FORM)
    time = gl.maximum(time_of(needed - 1 - done if BACKWARD else done, needed, tile, FORM), 0)
    return tile, locate(tile, time, sequences, batch)


@gluon.jit
def before_waiting(values: gl.tuple) -> None:
    """Has these computed here, while a message travels, and not after the wait, where they are used."""
    for k in gl.static_range(len(values)):
        gl.inline_asm_elementwise("", "=r,f", [values[k]], gl.int32, False, 1)
