"""Everything in a backward step but the recurrent matmul, for both kernel families."""

import triton
import triton.language as tl

from .arguments import Gradients, Saved, Sequences
from .tiles import (
    Place,
    Tile,
    add_each,
    keep_where,
    load_each,
    pointers,
    recurrent_slots,
    select_each,
    store_each,
    zeros,
)


@triton.jit
def fetch(
    tile: Tile, place: Place, saved: Saved, gradients: Gradients, LOAD: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """What `retreat` reads, through LOAD: `load_each`, or a prefetch with its signature."""
    pre = LOAD(pointers(saved.pre, place.row, tile, F.all_slots, F), place.active, F.first_gate, F.slots, F)
    before, dy, dc = zeros(tile, 1), (), ()
    if saved.operand is not None:
        before = LOAD(pointers(saved.operand, place.row, tile, F.stages, F), place.active, F.stage, 1, F)
    if saved.others is not None:
        at = pointers(saved.others, place.row, tile, F.stages * (F.states - 1), F)
        before += LOAD(at, place.active, F.stage * (F.states - 1), F.states - 1, F)
    if gradients.y is not None and F.stage == F.stages - 1:
        dy = LOAD(pointers(gradients.y, place.row, tile, 1, F), place.active, 0, 1, F)
    if gradients.cells is not None:
        dc = LOAD(pointers(gradients.cells, place.row, tile, 1, F), place.active, 0, 1, F)
    return pre, before, dy, dc


@triton.jit
def _widen(pre: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """An overflow only saturates a whole gate, but in a split one it would meet a zero and give NaN."""
    wide = pre.to(tl.float32)
    if pre.dtype == tl.float16 and F.slots > F.gates:
        wide = tl.maximum(tl.minimum(wide, 65504.0, tl.PropagateNan.ALL), -65504.0, tl.PropagateNan.ALL)
    return wide


@triton.jit
def add_to(state: tl.tuple, INDEX: tl.constexpr, value: tl.tensor) -> tl.tuple:
    return state[:INDEX] + (state[INDEX] + value.to(tl.float32),) + state[INDEX + 1 :]


@triton.jit
def retreat(
    fetched: tl.tuple,
    vectors: tl.tuple,
    d_after: tl.tuple,
    tile: Tile,
    place: Place,
    sequences: Sequences,
    F: tl.constexpr,
) -> tl.tuple:
    """Returns the gradients of the pre-activations and peepholes, and the cell's part of the earlier state's."""
    pre, before, dy, dc = fetched
    bias, peep = vectors
    if len(dy) > 0:
        d_after = add_to(d_after, 0, dy[0])
    if len(dc) > 0:
        d_after = add_to(d_after, 1, dc[0])
    pre, before = [_widen(p, F) for p in pre], [b.to(tl.float32) for b in before]
    d_pre, d_peep, d_before = F.gradient(add_each(pre, bias) if len(bias) > 0 else pre, peep, before, d_after, F.exact)
    d_before = select_each(tile.inside, d_before, d_before)  # gives a constant the tile's shape
    if sequences.lengths is not None:
        d_pre, d_peep = keep_where(place.active, d_pre), keep_where(place.active, d_peep)
        d_before = select_each(place.active, d_before, d_after)
    if sequences.reset is not None and F.stage == 0:
        d_before = keep_where(~place.reset, d_before)
    return d_pre, d_peep, d_before


@triton.jit
def store_pre_gradients(d_pre: tl.tuple, tile: Tile, place: Place, gradients: Gradients, F: tl.constexpr) -> None:
    store_each(pointers(gradients.pre, place.row, tile, F.all_slots, F), place.exists, F.first_gate, d_pre, F)


@triton.jit
def store_vector_gradients(
    d_pre: tl.tuple, d_peep: tl.tuple, tile: Tile, gradients: Gradients, add: tl.tensor, F: tl.constexpr
) -> None:
    at = pointers(gradients.vectors, tile.first, tile, 2 * F.all_gates + F.peepholes, F)
    parts = (d_pre[: F.gates], recurrent_slots(d_pre, F), d_peep)
    for k in tl.static_range(3):
        found = load_each(at, tile.inside & add, k * F.all_gates + F.first_gate, len(parts[k]), F)
        store_each(at, tile.inside, k * F.all_gates + F.first_gate, add_each(parts[k], found), F)
