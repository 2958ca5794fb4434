"""Everything in a forward step but the recurrent matmul, for both kernel families."""

import triton
import triton.language as tl

from .arguments import Outputs, Saved, Sequences
from .tiles import Place, Tile, add_each, keep_where, pointers, select_each, store_each, to_slots


@triton.jit
def advance(
    from_input: tl.tuple,
    from_state: tl.tuple,
    vectors: tl.tuple,
    state: tl.tuple,
    place: Place,
    sequences: Sequences,
    F: tl.constexpr,
) -> tl.tuple:
    """Returns the new state, and what `record` stores."""
    bias, peep = vectors
    if sequences.reset is not None and F.stage == 0:
        from_state, state = keep_where(~place.reset, from_state), keep_where(~place.reset, state)
    pre = to_slots(from_input, from_state, F)
    after, gates = F.step(add_each(pre, bias) if len(bias) > 0 else pre, peep, state, F.exact)
    if sequences.lengths is not None:
        after = select_each(place.active, after, state)
    return after, (pre, state, after, gates)


@triton.jit
def record(
    values: tl.tuple, tile: Tile, place: Place, sequences: Sequences, outputs: Outputs, saved: Saved, F: tl.constexpr
) -> None:
    """Padding is written too, so that every result repeats: with zeros, where the caller or a GEMM will read it."""
    pre, before, after, gates = values
    operand = before[:1]
    if sequences.lengths is not None and sequences.offsets is None:
        operand = keep_where(place.active, operand)
        after, gates = keep_where(place.active, after), keep_where(place.active, gates)
    if outputs.y is not None and F.stage == F.stages - 1:
        tl.store(pointers(outputs.y, place.row, tile, 1, F), after[0], place.exists)
    if outputs.gates is not None:
        store_each(pointers(outputs.gates, place.row, tile, F.all_gates, F), place.exists, F.first_gate, gates, F)
    if outputs.cells is not None:
        tl.store(pointers(outputs.cells, place.row, tile, 1, F), after[1], place.exists)
    if saved.pre is not None:
        store_each(pointers(saved.pre, place.row, tile, F.all_slots, F), place.exists, F.first_gate, pre, F)
    if saved.operand is not None:
        store_each(pointers(saved.operand, place.row, tile, F.stages, F), place.exists, F.stage, operand, F)
    if saved.others is not None:
        at = pointers(saved.others, place.row, tile, F.stages * (F.states - 1), F)
        store_each(at, place.exists, F.stage * (F.states - 1), before[1:], F)
