"""The loads and stores of a traced cell's step. Its formulas apply `active` themselves."""

import triton
import triton.language as tl

from ...call import Sequences
from ..buffers import Saved
from .tiles import Place, Tile, columns, keep_where, load_each, pointers


@triton.jit
def as_floats(values: tl.tuple) -> tl.tuple:
    return [value.to(tl.float32) for value in values]


@triton.jit
def after_reset(state: tl.tuple, place: Place, sequences: Sequences, FORM: tl.constexpr) -> tl.tuple:
    """The states, or their gradients. The constants among them stay."""
    if sequences.reset is not None and FORM.stage == 0:
        CONSTANT: tl.constexpr = FORM.other_states + 1 - FORM.constants
        state = keep_where(~place.reset, state[:CONSTANT]) + state[CONSTANT:]
    return state


@triton.jit
def units_of(place: Place, sequences: Sequences, FORM: tl.constexpr) -> tl.tuple:
    """What a resident loop's `math.sum_units` needs to know."""
    return (place.active, place.row, sequences.sums) if FORM.exchanged > 0 else ()


@triton.jit
def load_saved(tile: Tile, place: Place, saved: Saved, FORM: tl.constexpr) -> tl.tuple:
    kept = ()
    if saved.floats is not None:
        at = pointers(saved.floats, place.row, tile, FORM.float_columns, FORM)
        kept = load_each(columns(at, 0, FORM.float_columns, FORM), place.active)
    return kept


@triton.jit
def store_output(
    y: tl.tensor, value: tl.tensor, INDEX: tl.constexpr, tile: Tile, place: Place, FORM: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = FORM.directions * FORM.hidden
    at = y + (place.row * (FORM.outputs * WIDTH) + INDEX * WIDTH + tile.direction * FORM.hidden)
    tl.store(at + (tile.sample * (FORM.outputs * WIDTH) + tile.unit), value, place.exists)


@triton.jit
def store_columns(
    buffer: tl.tensor, values: tl.tuple, tile: Tile, place: Place, COLUMNS: tl.constexpr, FORM: tl.constexpr
) -> None:
    """The first columns of the buffer."""
    for k in tl.static_range(len(values)):
        tl.store(pointers(buffer, place.row, tile, COLUMNS, FORM) + k * FORM.hidden, values[k], place.exists)
