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
def nth_tile(
    index: tl.tensor, sequences: Sequences, steps: tl.tensor, batch: tl.tensor, FORM: tl.constexpr, TILING: tl.constexpr
) -> Tile:
    across: tl.constexpr = (FORM.hidden + TILING.units - 1) // TILING.units
    first, unit0 = index // across * TILING.samples, index % across * TILING.units
    sample, unit = tl.arange(0, TILING.samples)[:, None], unit0 + tl.arange(0, TILING.units)[None, :]
    return make_tile(tl.program_id(1), first, sample, unit, sequences, steps, batch, FORM)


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
