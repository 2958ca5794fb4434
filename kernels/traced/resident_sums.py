"""`math.sum_units` in the resident loops: the sums of some values over a head's units, then the first ones' spreads.

In one block the warps meet in shared memory. Several blocks meet in L2, where every row has words of its own for each
sum and block. A word is written once, and starts with all its bits set, which no result has.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..resident.common import indices
from .sums import own_sums, units_in, whole_sums


@gluon.constexpr_function
def _all_warps_in_each_thread(tile: gl.DistributedLinearLayout, warps: int) -> gl.DistributedLinearLayout:
    """[samples, warps], with each sample in the threads that have it in the tile."""
    registers = [[0, warp] for warp in (1, 2, 4) if warp < warps] + [each for each in tile.reg_bases if each[0]]
    lanes, others = ([[sample, 0] for sample, _ in bases] for bases in (tile.lane_bases, tile.warp_bases))
    return gl.DistributedLinearLayout(registers, lanes, others, [], [tile.shape[0], warps])


@gluon.jit
def _for_every_unit(sums: gl.tuple, like: gl.tensor) -> gl.tuple:
    layout: gl.constexpr = like.type.layout
    return [gl.convert_layout(each, gl.SliceLayout(1, layout), assert_trivial=True)[:, None] for each in sums]


@gluon.jit
def within_block(
    FORM: gl.constexpr, units: gl.tuple, values: gl.tuple, SPREADS: gl.constexpr, FIRST: gl.constexpr
) -> gl.tuple:
    """These buffers are smaller than the time loop's own, so the compiler places them behind those."""
    active = units[0]
    SAMPLES: gl.constexpr = active.shape[0]
    WARPS: gl.constexpr = active.shape[1] // 16
    by_warp = [gl.broadcast(value, active)[0].reshape(SAMPLES, WARPS, 8, 2) for value in values]
    mask = active.reshape(SAMPLES, WARPS, 8, 2)
    warp = indices(SAMPLES, WARPS, gl.SliceLayout(2, gl.SliceLayout(3, mask.type.layout)))[1]
    own = own_sums(by_warp, mask, gl.maximum(units_in(warp, 16, FORM), 1.0)[:, :, None][:, :, :, None], SPREADS)
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    buffers = [gl.allocate_shared_memory(gl.float32, (SAMPLES, WARPS), flat, e.reshape(SAMPLES, WARPS)) for e in own]
    gathered: gl.constexpr = _all_warps_in_each_thread(active.type.layout, WARPS)
    counts = units_in(indices(SAMPLES, WARPS, gathered)[1], 16, FORM)
    sums = whole_sums([buffer.load(gathered) for buffer in buffers], counts, SPREADS, FORM)
    return _for_every_unit(sums, active)


@gluon.constexpr_function
def _wait_ptx(words: int, pitch: int) -> tuple[str, str]:
    """Reads that many words until the warp has them all. After tens of seconds it traps, where it would hang."""
    at, wanted = f"${words}", f"${words + 1}"
    loads = [f"@w ld.relaxed.gpu.global.b32 ${k}, [{at} + {4 * pitch * k}];" for k in range(words)]
    tests = [f"setp.ne.and.b32 p, ${k}, -1, p;" for k in range(words)]
    ptx = f"""{{ .reg .pred p, w; .reg .b32 tries;
        setp.ne.b32 w, {wanted}, 0; mov.b32 tries, 0; {" ".join(f"mov.b32 ${k}, 0;" for k in range(words))}
        again: {" ".join(loads)}
        setp.eq.b32 p, tries, tries; {" ".join(tests)} vote.sync.all.pred p, p, 0xFFFFFFFF; @p bra.uni done;
        add.u32 tries, tries, 1; setp.eq.u32 p, tries, 0x8000000; @p trap; bra.uni again;
        done: }}"""
    return ptx, ",".join(["=r"] * words + ["l", "r"])


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.constexpr_function
def _lanes(blocks: int) -> int:
    return max(32, 1 << (blocks - 1).bit_length())


@gluon.jit
def between_blocks(
    FORM: gl.constexpr, units: gl.tuple, values: gl.tuple, SPREADS: gl.constexpr, FIRST: gl.constexpr
) -> gl.tuple:
    """A warp has one sample. The words are [rows, heads, sums, blocks], and each lane reads one block's."""
    active, row, mailboxes = units
    SAMPLES: gl.constexpr = active.shape[0]
    UNITS: gl.constexpr = active.shape[1]
    HEAD: gl.constexpr = FORM.exchanged * FORM.blocks
    by_block: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [SAMPLES, 1], [1, 0])
    by_sample: gl.constexpr = gl.SliceLayout(1, by_block)
    sample, block = indices(SAMPLES, _lanes(FORM.blocks), by_block)
    here = gl.program_id(0) % FORM.blocks
    at = mailboxes + (row * FORM.directions + gl.program_id(1)) * HEAD + FIRST * FORM.blocks
    at += sample * (FORM.directions * HEAD) + block
    is_active = gl.convert_layout(gl.max(active.to(gl.int32), 1), by_sample, assert_trivial=True)[:, None] != 0

    own = own_sums(values, active, units_in(here, UNITS, FORM), SPREADS)
    ptx: gl.constexpr = """{ .reg .pred p; .reg .b32 word; setp.eq.b32 p, $2, -1; selp.b32 word, 0x7FFFFFFF, $2, p;
        setp.ne.b32 p, $3, 0; @p st.relaxed.gpu.global.b32 [$1], word; }"""
    for k in gl.static_range(len(own)):
        word = gl.convert_layout(own[k], by_block, assert_trivial=True).to(gl.int32, bitcast=True)
        operands = [at + k * FORM.blocks, word, (is_active & (block == here)).to(gl.int32)]
        gl.inline_asm_elementwise(ptx, "=r,l,r,r", operands, gl.int32, False, 1)
    wait: gl.constexpr = _wait_ptx(len(own), FORM.blocks)
    operands = [at, (is_active & (block < FORM.blocks)).to(gl.int32)]
    parts = gl.inline_asm_elementwise(wait[0], wait[1], operands, _floats(len(own)), False, 1)
    return _for_every_unit(whole_sums(parts, units_in(block, UNITS, FORM), SPREADS, FORM), active)
