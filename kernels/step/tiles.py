"""Addressing, for both kernel families: a tile is some samples by some hidden units of one direction."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...call import Sequences
from ...definitions.cell import Weights
from ..buffers import Saved


class Tile(NamedTuple):
    direction: tl.tensor
    first: tl.tensor  # the first sample, in 64 bits, so that the offsets within a tile fit in 32
    sample: tl.tensor  # [samples, 1], counted from `first`
    unit: tl.tensor  # [1, units]
    inside: tl.tensor  # [samples, units]: within the batch and the width
    length: tl.tensor  # [samples, 1]


class Place(NamedTuple):
    """A tile at one time step."""

    time: tl.tensor
    row: tl.tensor  # of the tile's first sample
    exists: tl.tensor  # has a row in the buffers, be it padding
    active: tl.tensor  # is within its sequence
    reset: tl.tensor


@triton.jit
def make_tile(
    direction: tl.tensor,
    first: tl.tensor,
    sample: tl.tensor,
    unit: tl.tensor,
    sequences: Sequences,
    steps: tl.tensor,
    batch: tl.tensor,
    FORM: tl.constexpr,
) -> Tile:
    in_batch = sample < batch - first
    length = tl.where(in_batch, steps, 0)
    if sequences.lengths is not None:
        given = tl.load(sequences.lengths + first + sample, in_batch, 0)
        length = tl.minimum(tl.maximum(given, 0), steps).to(tl.int32)
    return Tile(direction, first.to(tl.int64), sample, unit, in_batch & (unit < FORM.hidden), length)


@triton.jit
def time_of(step: tl.tensor, steps: tl.tensor, tile: Tile, FORM: tl.constexpr) -> tl.tensor:
    """The reverse direction starts at the end, and a shorter sequence keeps its state until its own end comes."""
    if FORM.traced:
        time = steps - 1 - step if FORM.reverse else step
    else:
        time = tl.where(tile.direction == 0, step, steps - 1 - step) if FORM.directions == 2 else step
    return time


@triton.jit
def locate(tile: Tile, time: tl.tensor, sequences: Sequences, batch: tl.tensor) -> Place:
    row = tile.first + tl.cast(time, tl.int64) * batch
    exists, active = tile.inside, tile.inside
    if sequences.lengths is not None:
        active &= time < tile.length
    if sequences.offsets is not None:
        row, exists = tile.first + tl.load(sequences.offsets + time), active
    reset = tile.length < 0
    if sequences.reset is not None:
        reset = tl.load(sequences.reset + row + tile.sample, time < tile.length, 0) != 0
    return Place(tl.cast(time, tl.int64), row, exists, active, reset)


@triton.jit
def pointers(buffer: tl.tensor, row: tl.tensor, tile: Tile, COLUMNS: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Into a [rows, directions, COLUMNS, hidden] buffer."""
    size: tl.constexpr = COLUMNS * FORM.hidden
    return (
        buffer + (row * FORM.directions + tile.direction) * size + (tile.sample * (FORM.directions * size) + tile.unit)
    )


@triton.jit
def columns(at: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """From pointers into a buffer's first column, those into several."""
    found = ()
    for k in tl.static_range(FIRST, FIRST + COUNT):
        found += (at + k * FORM.hidden,)
    return found


@triton.jit
def gate_pointers(
    buffer: tl.tensor, row: tl.tensor, tile: Tile, COLUMNS: tl.constexpr, COUNT: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Into COUNT columns of a buffer with a column for each gate or slot, from the stage's first.

    A traced cell has one such buffer, that of its inputs, with as many columns as it needs.
    """
    if FORM.traced:
        found = columns(pointers(buffer, row, tile, FORM.inputs, FORM), 0, FORM.inputs, FORM)
    else:
        found = columns(pointers(buffer, row, tile, COLUMNS, FORM), FORM.first_gate, COUNT, FORM)
    return found


@triton.jit
def saved_pointers(saved: Saved, row: tl.tensor, tile: Tile, FORM: tl.constexpr) -> tl.tuple:
    """To the stage's pre-activations, then to its states after the first."""
    found = ()
    for k in tl.static_range(FORM.slots + FORM.states - 1):
        if FORM.saved_columns[k] < FORM.half_columns:
            at = pointers(saved.halves, row, tile, FORM.half_columns, FORM)
            found += columns(at, FORM.saved_columns[k], 1, FORM)
        else:
            at = pointers(saved.floats, row, tile, FORM.float_columns, FORM)
            found += columns(at, FORM.saved_columns[k] - FORM.half_columns, 1, FORM)
    return found


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def load_each(ats: tl.tuple, mask: tl.tensor) -> tl.tuple:
    """In their stored type: a conversion here would make the caller wait for the loads at once."""
    return [tl.load(at, mask, 0.0) for at in ats]


@triton.jit
def store_each(ats: tl.tuple, mask: tl.tensor, values: tl.tuple) -> None:
    for k in tl.static_range(len(values)):
        tl.store(ats[k], values[k], mask)


@triton.jit
def select_each(condition: tl.tensor, chosen: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    values = ()
    for k in tl.static_range(len(chosen)):
        values += (tl.where(condition, chosen[k], otherwise[k]),)
    return values


@triton.jit
def add_each(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    values = ()
    for k in tl.static_range(len(left)):
        values += (left[k] + right[k],)
    return values


@triton.jit
def keep_where(condition: tl.tensor, values: tl.tuple) -> tl.tuple:
    """Zero elsewhere. By selecting, because a product with zero keeps a NaN."""
    return [tl.where(condition, value, 0.0) for value in values]


@triton.jit
def zeros(tile: Tile, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.where(tile.inside, 0.0, 0.0),)
    return values


@triton.jit
def state_rows(tile: Tile, batch: tl.tensor, order: tl.tensor) -> tl.tensor:
    """Where the tile's samples are in a [directions * batch, width] state."""
    sample = tile.first + tile.sample
    if order is not None:
        is_sorted = (sample < batch) & is_given(order)
        home = tl.minimum(tl.maximum(tl.load(order + sample, is_sorted, 0), 0), batch - 1)
        sample = tl.where(is_sorted, home, sample)
    return sample + tile.direction.to(tl.int64) * batch


@triton.jit
def state_offsets(tile: Tile, batch: tl.tensor, order: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Of each sample's first unit in a state. A sample's heads lie side by side."""
    if FORM.traced:
        rows = (tile.first + tile.sample) * FORM.directions + tile.direction
    else:
        rows = state_rows(tile, batch, order)
    return rows * FORM.hidden


@triton.jit
def load_state(buffers: tl.tuple, tile: Tile, batch: tl.tensor, order: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Zeros from a null buffer."""
    at = state_offsets(tile, batch, order, FORM) + tile.unit
    return [tl.load(buffer + at, tile.inside & is_given(buffer), 0.0).to(tl.float32) for buffer in buffers]


@triton.jit
def store_state(
    buffers: tl.tuple, state: tl.tuple, tile: Tile, batch: tl.tensor, order: tl.tensor, FORM: tl.constexpr
) -> None:
    at = state_offsets(tile, batch, order, FORM) + tile.unit
    for k in tl.static_range(len(buffers)):
        tl.store(buffers[k] + at, state[k], tile.inside & is_given(buffers[k]))


@triton.jit
def of_direction(parameter: tl.tuple, direction: tl.tensor) -> tl.tensor:
    chosen = parameter[len(parameter) - 1]
    for k in tl.static_range(len(parameter) - 1):
        chosen = tl.where(direction == k, parameter[k], chosen)
    return chosen


@triton.jit
def to_slots(from_input: tl.tuple, from_state: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Adds each gate's two parts, but for a split last gate."""
    whole: tl.constexpr = 2 * FORM.gates - FORM.slots
    from_input, from_state = [x.to(tl.float32) for x in from_input], [x.to(tl.float32) for x in from_state]
    return add_each(from_input[:whole], from_state[:whole]) + from_input[whole:] + from_state[whole:]


@triton.jit
def recurrent_slots(slots: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """For each gate, the slot that its recurrent part went to."""
    if FORM.traced:
        found = slots[FORM.first_of_gates : FORM.first_of_gates + FORM.gates]
    else:
        found = slots[: FORM.gates - 1] + (slots[FORM.slots - 1],)
    return found


@triton.jit
def load_vectors(weights: Weights, direction: tl.tensor, unit: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The biases, by slot, and the peephole weights. Either may be empty. A traced cell's are all peepholes."""
    bias, peep, mask = (), (), unit < FORM.hidden
    if weights.b_ih is not None:
        b_ih = columns(of_direction(weights.b_ih, direction) + unit, FORM.first_gate, FORM.gates, FORM)
        b_hh = columns(of_direction(weights.b_hh, direction) + unit, FORM.first_gate, FORM.gates, FORM)
        bias = to_slots(load_each(b_ih, mask), load_each(b_hh, mask), FORM)
    if weights.peephole is not None and FORM.traced:
        for k in tl.static_range(len(weights.peephole)):
            at = weights.peephole[k] + direction * FORM.vector_strides[k] + unit
            peep += (tl.load(at, mask, 0.0).to(tl.float32),)
    elif weights.peephole is not None:
        peep = load_each(columns(of_direction(weights.peephole, direction) + unit, 0, FORM.peepholes, FORM), mask)
        peep = [p.to(tl.float32) for p in peep]
    return bias, peep
