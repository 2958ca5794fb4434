"""What the streamed kernels share: their tiles, the carried states and the wait between stages.

A stage's tiles are dealt out to the blocks of a direction. The states go from stage to stage through float32 buffers
in L2, which have two sides: a stage reads one and writes the other.
"""

import triton
import triton.language as tl

from ...call import Sequences
from ..step.tiles import Tile, make_tile

COUNTER_WORDS = tl.constexpr(32)  # a cache line for each direction's count of arrivals, at the start of the scratch
# The first warp announces the block and waits. After tens of seconds it traps, where it would otherwise hang.
_ARRIVE_AND_WAIT = tl.constexpr("""{
.reg .pred p; .reg .b32 thread, seen, tries;
mov.u32 thread, %tid.x; mov.b32 tries, 0; mov.b32 $0, 0;
setp.ge.u32 p, thread, 32; @p bra.uni done;
setp.eq.u32 p, thread, 0; @p red.release.gpu.global.add.u32 [$1], 1;
again: ld.acquire.gpu.global.u32 seen, [$1];
sub.s32 seen, seen, $2; setp.ge.s32 p, seen, 0; vote.sync.all.pred p, p, 0xFFFFFFFF; @p bra.uni done;
add.u32 tries, tries, 1; setp.eq.u32 p, tries, 0x8000000; @p trap; bra.uni again;
done: }""")


@triton.jit
def wait_for_all(scratch: tl.tensor, waits: tl.tensor) -> tl.tensor:
    """Until every block of this direction has come here, and its stores can be seen. Returns the new count of waits."""
    tl.debug_barrier()
    operands = [scratch + tl.program_id(1) * COUNTER_WORDS, (waits + 1) * tl.num_programs(0)]
    tl.inline_asm_elementwise(_ARRIVE_AND_WAIT, "=r,l,r", operands, tl.int32, False, 1)
    tl.debug_barrier()
    return waits + 1


@triton.jit
def tile_count(batch: tl.tensor, FORM: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    return tl.cdiv(batch, TILING.samples) * ((FORM.hidden + TILING.units - 1) // TILING.units)


@triton.jit
def _first_unit(index: tl.tensor, WIDTH: tl.constexpr, UNITS: tl.constexpr) -> tl.tensor:
    return index % ((WIDTH + UNITS - 1) // UNITS) * UNITS


@triton.jit
def nth_tile(
    index: tl.tensor, sequences: Sequences, steps: tl.tensor, batch: tl.tensor, FORM: tl.constexpr, TILING: tl.constexpr
) -> Tile:
    across: tl.constexpr = (FORM.hidden + TILING.units - 1) // TILING.units
    first, unit0 = index // across * TILING.samples, _first_unit(index, FORM.hidden, TILING.units)
    sample, unit = tl.arange(0, TILING.samples)[:, None], unit0 + tl.arange(0, TILING.units)[None, :]
    return make_tile(tl.program_id(1), first, sample, unit, sequences, steps, batch, FORM)


@triton.constexpr_function
def _halvings(gates: int) -> int:
    return (gates - 1).bit_length()


@triton.jit
def gate_lines(index: tl.tensor, UNITS: tl.constexpr, GATES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The lines of a [GATES * WIDTH, depth] matrix that the nth tile needs, as [1, columns], and which of them exist.

    All gates go into one dot, a unit's side by side: of several narrow dots, Triton has every warp compute the whole.
    """
    PADDED: tl.constexpr = 1 << _halvings(GATES)
    column = tl.arange(0, UNITS * PADDED)[None, :]
    first, gate, unit = _first_unit(index, WIDTH, UNITS), column % PADDED, column // PADDED
    # Added in 64 bits, a thread's lines are constant distances apart, and share one address register.
    return first.to(tl.int64) + (gate * WIDTH + unit), (gate < GATES) & (unit < WIDTH - first)


@triton.jit
def by_gate(total: tl.tensor, GATES: tl.constexpr) -> tl.tuple:
    """From a product with `gate_lines`, a [samples, units] tensor for each gate."""
    parts = (total,)
    for _ in tl.static_range(_halvings(GATES)):
        pairs = [tl.split(tl.reshape(part, (part.shape[0], part.shape[1] // 2, 2))) for part in parts]
        parts = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return parts[:GATES]


@triton.jit
def carried(
    scratch: tl.tensor, turn: tl.tensor, batch: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The buffers of COUNT states before that turn. A projection's comes after the cell's."""
    size = batch.to(tl.int64) * (FORM.directions * ((max(FORM.hidden, FORM.width) + 3) // 4 * 4))
    buffers = ()
    for k in tl.static_range(FIRST, FIRST + COUNT):
        buffers += (scratch + FORM.directions * COUNTER_WORDS + (2 * k + (turn & 1)) * size,)
    return buffers
