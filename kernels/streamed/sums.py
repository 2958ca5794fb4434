"""Sums over a head's units in the streamed loop. Each tile gives its sums, and its spreads about its own means.

The spread of the whole follows from those with no loss of accuracy, so a variance waits for no mean. Tiles are added in
a fixed order, so results repeat. A tile's partial sum lies where a state has the unit with the tile's number.
"""

import triton
import triton.language as tl

from ..step.tiles import Tile, keep_where, load_each, state_offsets
from .common import carried


@triton.constexpr_function
def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@triton.jit
def _units_in(part: tl.tensor, FORM: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(FORM.hidden - part * TILING.units, 0), TILING.units).to(tl.float32)


@triton.jit
def send_sums(
    values: tl.tuple,
    step: tl.tensor,
    batch: tl.tensor,
    index: tl.tensor,
    tile: Tile,
    scratch: tl.tensor,
    PHASE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Those to be summed, and then an extra term for each of the first ones' spreads."""
    part, values = index % ((PHASE.hidden + TILING.units - 1) // TILING.units), keep_where(tile.inside, values)
    found = [tl.sum(value, 1)[:, None] for value in values[: PHASE.summed]]
    for k in tl.static_range(PHASE.spreads):
        distance = tl.where(tile.inside, values[k] - found[k] / _units_in(part, PHASE, TILING), 0.0)
        found += (tl.sum(distance * distance + values[PHASE.summed + k], 1)[:, None],)
    within = tile.unit - part * TILING.units  # a store in the tile's own shape keeps its layout
    buffers, at = (
        carried(scratch, step, batch, PHASE.first_sum, len(found), PHASE),
        state_offsets(tile, batch, None, PHASE),
    )
    for k in tl.static_range(len(found)):
        tl.store(buffers[k] + at + (part + within), found[k], tile.inside & (within == 0))


@triton.jit
def receive_sums(
    step: tl.tensor, batch: tl.tensor, tile: Tile, scratch: tl.tensor, SENDER: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """The sums and then the spreads, each [samples, 1]."""
    ACROSS: tl.constexpr = (SENDER.hidden + TILING.units - 1) // TILING.units
    part = tl.arange(0, _power_of_two(ACROSS))[None, :]
    at, counts = state_offsets(tile, batch, None, SENDER) + part, _units_in(part, SENDER, TILING)
    buffers = carried(scratch, step, batch, SENDER.first_sum, SENDER.summed + SENDER.spreads, SENDER)
    parts = load_each([buffer + at for buffer in buffers], (tile.length > 0) & (part < ACROSS))
    found = [tl.sum(each, 1)[:, None] for each in parts[: SENDER.summed]]
    for k in tl.static_range(SENDER.spreads):
        distance = parts[k] * (1.0 / tl.maximum(counts, 1.0)) - found[k] * (1.0 / SENDER.hidden)
        found += (tl.sum(parts[SENDER.summed + k] + counts * distance * distance, 1)[:, None],)
    return found
