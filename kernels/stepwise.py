"""One fused launch for each step, for any width and for exact float32. The grid is (tiles, directions)."""

import triton
import triton.language as tl

from .arguments import Gradients, Outputs, Parameters, Saved, Sequences
from .step_backward import add_to, fetch, retreat, store_pre_gradients, store_vector_gradients
from .step_forward import advance, record
from .tiles import (
    Tile,
    load_each,
    load_state,
    load_vectors,
    locate,
    make_tile,
    of_direction,
    pointers,
    store_state,
    time_of,
    zeros,
)


@triton.jit
def _own_tile(sequences: Sequences, steps: tl.tensor, batch: tl.tensor, F: tl.constexpr, P: tl.constexpr) -> Tile:
    across: tl.constexpr = (F.hidden + P.units - 1) // P.units
    first, unit0 = tl.program_id(0) // across * P.samples, tl.program_id(0) % across * P.units
    sample, unit = tl.arange(0, P.samples)[:, None], unit0 + tl.arange(0, P.units)[None, :]
    return make_tile(tl.program_id(1), first, sample, unit, sequences, steps, batch, F)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def _dot(a: tl.tensor, w: tl.tensor, total: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if w.dtype != tl.float32:
        total = tl.dot(a.to(w.dtype), w, total)
    elif F.exact:
        total = tl.dot(a, w, total, input_precision="tf32x3")
    else:  # the tensor cores truncate, and that bias would grow with every step
        total = tl.dot(_round_to_tf32(a), _round_to_tf32(w), total, input_precision="tf32")
    return total


@triton.jit
def _gate_products(
    rows: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    tile: Tile,
    valid: tl.tensor,
    F: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """rows[samples, WIDTH] @ weights[the tile's units of a gate, WIDTH]^T, for each of the stage's gates."""
    totals = zeros(tile, F.gates)
    for start in range(0, WIDTH, P.depth):
        k = start + tl.arange(0, P.depth)
        a = tl.load(rows + (tile.sample * WIDTH + k[None, :]), valid & (k[None, :] < WIDTH), 0.0)
        updated = ()
        for gate in tl.static_range(F.gates):
            at = weights + ((F.first_gate + gate) * F.hidden + tile.unit).to(tl.int64) * WIDTH + k[:, None]
            updated += (_dot(a, tl.load(at, (tile.unit < F.hidden) & (k[:, None] < WIDTH), 0.0), totals[gate], F),)
        totals = updated
    return totals


@triton.jit(do_not_specialize=["step", "steps", "batch"])
def stepwise_forward(
    step: tl.int32,
    steps: tl.int32,
    batch: tl.int32,
    x: tl.tensor,
    w_ih: tl.tuple,
    parameters: Parameters,
    sequences: Sequences,
    before: tl.tuple,
    after: tl.tuple,
    outputs: Outputs,
    saved: Saved,
    FEATURES: tl.constexpr,
    F: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """With `w_ih`, x is the input itself, [rows, FEATURES]. Without, it has been projected."""
    tile = _own_tile(sequences, steps, batch, F, P)
    time = time_of(step, steps, tile, F)
    place, valid = locate(tile, time, sequences, batch), time < tile.length
    vectors, state = load_vectors(parameters, tile.direction, tile.unit, F), load_state(before, tile, batch, F)
    if w_ih is None:
        from_input = load_each(pointers(x, place.row, tile, F.all_gates, F), place.active, F.first_gate, F.gates, F)
    else:
        weights = of_direction(w_ih, tile.direction)
        from_input = _gate_products(x + place.row * FEATURES, weights, FEATURES, tile, valid, F, P)
    from_state = zeros(tile, F.gates)
    if before[0] is not None:
        h = before[0] + (tile.first + tile.direction.to(tl.int64) * batch) * F.hidden
        from_state = _gate_products(h, of_direction(parameters.w_hh, tile.direction), F.hidden, tile, valid, F, P)
    state, values = advance(from_input, from_state, vectors, state, place, sequences, F)
    store_state(after, state, tile, batch, F)
    record(values, tile, place, sequences, outputs, saved, F)


@triton.jit
def _recurrent_gradient(
    step: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    tile: Tile,
    parameters: Parameters,
    sequences: Sequences,
    gradients: Gradients,
    F: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """d_pre @ W_hh[:, the tile's units], for the stage F at `step`."""
    time = time_of(step, steps, tile, F)
    place, valid = locate(tile, time, sequences, batch), time < tile.length
    size: tl.constexpr = F.all_slots * F.hidden
    rows = gradients.pre + (place.row * F.directions + tile.direction) * size + tile.sample * (F.directions * size)
    weights = of_direction(parameters.w_hh, tile.direction) + tile.unit
    total = zeros(tile, 1)[0]
    for gate in tl.static_range(F.gates):
        slot = F.first_gate + (gate if gate < F.gates - 1 else F.slots - 1)
        for start in range(0, F.hidden, P.depth):
            k = start + tl.arange(0, P.depth)
            d_pre = tl.load(rows + slot * F.hidden + k[None, :], valid & (k[None, :] < F.hidden), 0.0)
            at = weights + ((F.first_gate + gate) * F.hidden + k[:, None]).to(tl.int64) * F.hidden
            total = _dot(d_pre, tl.load(at, (k[:, None] < F.hidden) & (tile.unit < F.hidden), 0.0), total, F)
    if sequences.reset is not None and F.stage == 0:
        total = tl.where(place.reset, 0.0, total)
    return total


@triton.jit(do_not_specialize=["step", "steps", "batch"])
def stepwise_backward(
    step: tl.int32,
    steps: tl.int32,
    batch: tl.int32,
    parameters: Parameters,
    sequences: Sequences,
    d_after: tl.tuple,
    d_before: tl.tuple,
    saved: Saved,
    gradients: Gradients,
    F: tl.constexpr,
    NEXT: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Finishes the matmul of the stage NEXT, which follows F, then goes back through F's cell update.

    The last stage of step -1 has only that matmul, and gives the initial state's gradient.
    """
    tile = _own_tile(sequences, steps, batch, F, P)
    d_state = load_state(d_after, tile, batch, F)
    later = step + 1 if NEXT.stage == 0 else step
    if later < steps:
        dh = _recurrent_gradient(later, steps, batch, tile, parameters, sequences, gradients, NEXT, P)
        d_state = add_to(d_state, 0, dh)
    if step >= 0:
        place = locate(tile, time_of(step, steps, tile, F), sequences, batch)
        fetched = fetch(tile, place, saved, gradients, load_each, F)
        vectors = load_vectors(parameters, tile.direction, tile.unit, F)
        d_pre, d_peep, d_state = retreat(fetched, vectors, d_state, tile, place, sequences, F)
        store_pre_gradients(d_pre, tile, place, gradients, F)
        if gradients.vectors is not None:
            store_vector_gradients(d_pre, d_peep, tile, gradients, step < steps - 1, F)
    store_state(d_before, d_state, tile, batch, F)
