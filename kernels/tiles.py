"""Addressing, for both kernel families: a tile is some samples by some hidden units of one direction."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Parameters, Sequences


class Tile(NamedTuple):
    direction: tl.tensor
    first: tl.tensor  # the first sample, in 64 bits, so that the offsets within a tile fit in 32
    sample: tl.tensor  # [samples, 1], counted from `first`
    unit: tl.tensor  # [1, units]
    inside: tl.tensor  # [samples, units]: within the batch and the width
    length: tl.tensor  # [samples, 1]


class Place(NamedTuple):
    """A tile at one time step."""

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
    F: tl.constexpr,
) -> Tile:
    in_batch = sample < batch - first
    length = tl.where(in_batch, steps, 0)
    if sequences.lengths is not None:
        given = tl.load(sequences.lengths + first + sample, in_batch, 0)
        length = tl.minimum(tl.maximum(given, 0), steps).to(tl.int32)
    return Tile(direction, first.to(tl.int64), sample, unit, in_batch & (unit < F.hidden), length)


@triton.jit
def time_of(step: tl.tensor, steps: tl.tensor, tile: Tile, F: tl.constexpr) -> tl.tensor:
    """The reverse direction starts at the end, and a shorter sequence keeps its state until its own end comes."""
    return tl.where(tile.direction == 0, step, steps - 1 - step) if F.directions == 2 else step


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
    return Place(row, exists, active, reset)


@triton.jit
def pointers(buffer: tl.tensor, row: tl.tensor, tile: Tile, WIDTH: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """Into a [rows, directions, WIDTH * hidden] buffer."""
    size: tl.constexpr = WIDTH * F.hidden
    return buffer + (row * F.directions + tile.direction) * size + (tile.sample * (F.directions * size) + tile.unit)


@triton.jit
def load_each(at: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """In their stored type: a conversion here would make the caller wait for the loads at once."""
    values = ()
    for k in tl.static_range(FIRST, FIRST + COUNT):
        values += (tl.load(at + k * F.hidden, mask, 0.0),)
    return values


@triton.jit
def store_each(at: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, values: tl.tuple, F: tl.constexpr) -> None:
    for k in tl.static_range(len(values)):
        tl.store(at + (FIRST + k) * F.hidden, values[k], mask)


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
def _state_pointers(buffer: tl.tensor, tile: Tile, batch: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return buffer + ((tile.first + tile.direction.to(tl.int64) * batch + tile.sample) * F.hidden + tile.unit)


@triton.jit
def load_state(buffers: tl.tuple, tile: Tile, batch: tl.tensor, F: tl.constexpr) -> tl.tuple:
    state = ()
    for k in tl.static_range(F.states):
        if buffers[k] is None:
            state += zeros(tile, 1)
        else:
            state += (tl.load(_state_pointers(buffers[k], tile, batch, F), tile.inside, 0.0).to(tl.float32),)
    return state


@triton.jit
def store_state(buffers: tl.tuple, state: tl.tuple, tile: Tile, batch: tl.tensor, F: tl.constexpr) -> None:
    for k in tl.static_range(F.states):
        if buffers[k] is not None:
            tl.store(_state_pointers(buffers[k], tile, batch, F), state[k], tile.inside)


@triton.jit
def of_direction(parameter: tl.tuple, direction: tl.tensor) -> tl.tensor:
    return tl.where(direction == 0, parameter[0], parameter[1]) if len(parameter) == 2 else parameter[0]


@triton.jit
def to_slots(from_input: tl.tuple, from_state: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Adds each gate's two parts, but for a split last gate."""
    whole: tl.constexpr = 2 * F.gates - F.slots
    from_input, from_state = [x.to(tl.float32) for x in from_input], [x.to(tl.float32) for x in from_state]
    return add_each(from_input[:whole], from_state[:whole]) + from_input[whole:] + from_state[whole:]


@triton.jit
def recurrent_slots(slots: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """For each gate, the slot that its recurrent part went to."""
    return slots[: F.gates - 1] + (slots[F.slots - 1],)


@triton.jit
def load_vectors(parameters: Parameters, direction: tl.tensor, unit: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The biases, by slot, and the peephole weights. Either may be empty."""
    bias, peep, mask = (), (), unit < F.hidden
    if parameters.b_ih is not None:
        b_ih = load_each(of_direction(parameters.b_ih, direction) + unit, mask, F.first_gate, F.gates, F)
        b_hh = load_each(of_direction(parameters.b_hh, direction) + unit, mask, F.first_gate, F.gates, F)
        bias = to_slots(b_ih, b_hh, F)
    if parameters.peephole is not None:
        peep = load_each(of_direction(parameters.peephole, direction) + unit, mask, 0, F.peepholes, F)
        peep = [p.to(tl.float32) for p in peep]
    return bias, peep
