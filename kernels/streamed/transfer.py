"""Moving the states, or their gradients, between the caller's tensors and the carried buffers.

With a projection, the caller's first state is the projection's, and the cell's own first state starts as zeros.
PROJECTION is then the layer's form with the projection's width for `hidden`, and otherwise None.
"""

import triton
import triton.language as tl

from ...call import Sequences
from ..step.tiles import load_state, store_state, zeros
from .common import carried, nth_tile, tile_count


@triton.jit
def carry_in(
    given: tl.tuple,
    scratch: tl.tensor,
    sequences: Sequences,
    steps: tl.tensor,
    batch: tl.tensor,
    FORM: tl.constexpr,
    PROJECTION: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    SKIPPED: tl.constexpr = 1 if FORM.projected else 0
    for index in range(tl.program_id(0), tile_count(batch, FORM, TILING), tl.num_programs(0)):
        tile = nth_tile(index, sequences, steps, batch, FORM, TILING)
        state = load_state(given[SKIPPED:], tile, batch, sequences.order, FORM)
        state = zeros(tile, SKIPPED) + state + zeros(tile, FORM.states - len(given))
        store_state(carried(scratch, 0, batch, 0, FORM.states, FORM), state, tile, batch, None, FORM)
    if FORM.projected:
        for index in range(tl.program_id(0), tile_count(batch, PROJECTION, TILING), tl.num_programs(0)):
            narrow = nth_tile(index, sequences, steps, batch, PROJECTION, TILING)
            output = load_state(given[:1], narrow, batch, sequences.order, PROJECTION)
            store_state(carried(scratch, 0, batch, FORM.states, 1, FORM), output, narrow, batch, None, PROJECTION)


@triton.jit
def carry_out(
    wanted: tl.tuple,
    buffers: tl.tuple,
    sequences: Sequences,
    steps: tl.tensor,
    batch: tl.tensor,
    FORM: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Each block copies the tiles that it wrote itself."""
    tl.debug_barrier()
    for index in range(tl.program_id(0), tile_count(batch, FORM, TILING), tl.num_programs(0)):
        tile = nth_tile(index, sequences, steps, batch, FORM, TILING)
        store_state(wanted, load_state(buffers, tile, batch, None, FORM), tile, batch, sequences.order, FORM)
