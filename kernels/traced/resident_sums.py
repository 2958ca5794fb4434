"""`math.sum_units` in the resident loops: each value's sum over a head's units, and then some spreads.

A spread is the sum of a value's squared distances from its mean, plus the sum of its `extra`. Groups of units merge two
by two, each with its sums and its spreads about its own means, so a variance waits for no mean and loses no accuracy.

In one block the warps meet in shared memory. Several blocks meet in L2, where every row has words of its own for each
sum and block. A word is written once, and starts with all its bits set, which no result has.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..resident import shared_memory
from ..resident.common import indices, neighbours
from ..step.tiles import add_each, keep_where
from ..triton_internals import barrier


@gluon.jit
def _units_from(start: gl.tensor, SIZE: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    return gl.minimum(gl.maximum(FORM.hidden - gl.to_tensor(start), 0), SIZE).to(gl.float32)


@gluon.jit
def _merged(
    own: gl.tuple, other: gl.tuple, unit: gl.tensor, SIZE: gl.constexpr, SPREADS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """Two neighbouring groups of SIZE units as one. `unit` is any of the first's, and beyond the width are zeros."""
    SUMS: gl.constexpr = len(own) - SPREADS
    both, between = add_each(own, other), ()
    for k in gl.static_range(SPREADS):
        if FORM.hidden % (2 * SIZE) == 0:
            distance, weight = own[k] - other[k], 0.5 / SIZE
        else:
            start = unit // SIZE * SIZE
            here, there = _units_from(start, SIZE, FORM), _units_from(start ^ SIZE, SIZE, FORM)
            distance, weight = own[k] * there - other[k] * here, 1.0 / gl.maximum(here * there * (here + there), 1.0)
        between += (distance * weight * distance,)
    return both[:SUMS] + add_each(both[SUMS:], between)


@gluon.constexpr_function
def _swap_ptx(lanes: int) -> str:
    return f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, 0xFFFFFFFF;"


@gluon.jit
def _from_lane(values: gl.tuple, DISTANCE: gl.constexpr) -> gl.tuple:
    return [gl.inline_asm_elementwise(_swap_ptx(DISTANCE), "=r,r", [each], gl.float32, False, 1) for each in values]


@gluon.constexpr_function
def _lane_distance(layout: gl.DistributedLinearLayout | gl.SliceLayout, units: int) -> int:
    """Between the lanes of two units that are that far apart. Zero if one thread has both."""
    if isinstance(layout, gl.SliceLayout):
        return units // neighbours(layout)
    return sum(1 << bit for bit, (_, unit) in enumerate(layout.lane_bases) if unit == units)


@gluon.constexpr_function
def _log2(count: int) -> int:
    return (count - 1).bit_length()


@gluon.jit
def _pairs(values: gl.tensor) -> gl.tuple:
    return gl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))


@gluon.jit
def _within_warp(
    values: gl.tuple, extras: gl.tuple, active: gl.tensor, first: gl.tensor, UNITS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """For groups of UNITS, in a tile that starts at unit `first`. Also the sample and the unit of each result."""
    layout: gl.constexpr = active.type.layout
    sample, unit = indices(active.shape[0], active.shape[1], layout)
    sample, unit = gl.broadcast(sample, first + unit)
    group = keep_where(active, values) + keep_where(active, extras)
    for level in gl.static_range(_log2(UNITS)):
        if _lane_distance(layout, 1 << level) == 0:
            halves, sample, unit = [_pairs(each) for each in group], _pairs(sample)[0], _pairs(unit)[0]
            group, other = [half[0] for half in halves], [half[1] for half in halves]
        else:
            other = _from_lane(group, _lane_distance(layout, 1 << level))
        group = _merged(group, other, unit, 1 << level, len(extras), FORM)
    return group, sample, unit


@gluon.jit
def _of_all_warps(
    row: gl.tensor, COUNT: gl.constexpr, SPREADS: gl.constexpr, WARPS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """From a sample's [sums, warps] in shared memory."""
    by_sum, groups = (), ()
    for k in gl.static_range(COUNT):
        words = shared_memory.load_integers(row, 4 * k * WARPS, min(WARPS, 4))
        if WARPS == 8:
            words += shared_memory.load_integers(row, 4 * k * WARPS + 16, 4)
        by_sum += ([word.to(gl.float32, bitcast=True) for word in words],)
    for warp in gl.static_range(WARPS):
        groups += ([each[warp] for each in by_sum],)
    for level in gl.static_range(_log2(WARPS)):
        fewer = ()
        for k in gl.static_range(0, len(groups), 2):
            fewer += (_merged(groups[k], groups[k + 1], k * 16 << level, 16 << level, SPREADS, FORM),)
        groups = fewer
    return groups[0]  # type: ignore[misc]


@gluon.jit
def within_block(
    FORM: gl.constexpr, units: gl.tuple, values: gl.tuple, extras: gl.tuple, FIRST: gl.constexpr
) -> gl.tuple:
    """Shared memory starts with [samples, a step's sums, warps], which the time loop's own barrier protects."""
    active = units[0]
    WARPS: gl.constexpr = active.shape[1] // 16
    SAMPLE: gl.constexpr = 4 * FORM.exchanged * WARPS  # bytes
    start = shared_memory.start() + 4 * FIRST * WARPS
    own, sample, unit = _within_warp(values, extras, active, 0, 16, FORM)
    ptx: gl.constexpr = "{ .reg .pred p; setp.eq.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }"
    for k in gl.static_range(len(own)):
        at = start + (sample * SAMPLE + unit // 16 * 4) + 4 * k * WARPS
        gl.inline_asm_elementwise(ptx, "=r,r,r,r", [at, own[k], unit % 16], gl.int32, False, 1)
    barrier()
    row = start + gl.arange(0, active.shape[0], gl.SliceLayout(1, active.type.layout)) * SAMPLE
    return [each[:, None] for each in _of_all_warps(row, len(own), len(extras), WARPS, FORM)]


@gluon.constexpr_function
def _wait_ptx(sums: int, blocks: int, pitch: int) -> tuple[str, str]:
    """Reads [blocks, sums] words until the warp has them all. After tens of seconds it traps, where it would hang.

    The last operands are the first block's address, and how many of the blocks there are. The rest give zeros.
    """
    words = sums * blocks
    loads = [
        f"setp.gt.s32 p, ${words + 1}, {block}; "
        + " ".join(
            f"@p ld.relaxed.gpu.global.b32 ${block * sums + k}, [${words} + {4 * (pitch * k + block)}];"
            for k in range(sums)
        )
        for block in range(blocks)
    ]
    tests = [f"setp.ne.and.b32 p, ${k}, -1, p;" for k in range(1, words)]
    ptx = f"""{{ .reg .pred p; .reg .b32 tries; mov.b32 tries, 0; {" ".join(f"mov.b32 ${k}, 0;" for k in range(words))}
        again: {" ".join(loads)}
        setp.ne.b32 p, $0, -1; {" ".join(tests)} vote.sync.all.pred p, p, 0xFFFFFFFF; @p bra.uni done;
        add.u32 tries, tries, 1; setp.eq.u32 p, tries, 0x8000000; @p trap; bra.uni again;
        done: }}"""
    return ptx, ",".join(["=r"] * words + ["l", "r"])


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.jit
def _wait_for_blocks(
    at: gl.tensor, first: gl.tensor, is_active: gl.tensor, SUMS: gl.constexpr, BLOCKS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    wait: gl.constexpr = _wait_ptx(SUMS, BLOCKS, FORM.blocks)
    operands, groups = [at + first, gl.where(is_active, FORM.blocks - first, 0)], ()
    words = gl.inline_asm_elementwise(wait[0], wait[1], operands, _floats(SUMS * BLOCKS), False, 1)
    for k in gl.static_range(BLOCKS):
        groups += (words[k * SUMS : (k + 1) * SUMS],)
    return groups


@gluon.jit
def between_blocks(
    FORM: gl.constexpr, units: gl.tuple, values: gl.tuple, extras: gl.tuple, FIRST: gl.constexpr
) -> gl.tuple:
    """A warp has one sample. The words are [rows, heads, sums, blocks], and each lane reads those of a block or two."""
    active, row, mailboxes = units
    UNITS: gl.constexpr = active.shape[1]
    LANES: gl.constexpr = min(UNITS, 32)  # with 16 units, the halves of a warp repeat each other
    HEAD: gl.constexpr = FORM.exchanged * FORM.blocks
    here = gl.program_id(0) % FORM.blocks
    own, sample, unit = _within_warp(values, extras, active, here * UNITS, UNITS, FORM)
    lane = unit % UNITS // (UNITS // LANES)
    ptx: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, 0xFFFFFFFF; selp.b32 $0, 1, 0, p; }"
    )
    any_unit = (_pairs(active.to(gl.int32))[0] if UNITS > LANES else active).to(gl.int32)
    is_active = gl.inline_asm_elementwise(ptx, "=r,r", [any_unit], gl.int32, False, 1) != 0
    at = mailboxes + ((row * FORM.directions + gl.program_id(1)) * HEAD + FIRST * FORM.blocks)
    at += sample * (FORM.directions * HEAD)

    send: gl.constexpr = """{ .reg .pred p; .reg .b32 word; setp.eq.b32 p, $2, -1; selp.b32 word, 0x7FFFFFFF, $2, p;
        setp.ne.b32 p, $3, 0; @p st.relaxed.gpu.global.b32 [$1], word; }"""
    for k in gl.static_range(len(own)):
        word, is_sender = own[k].to(gl.int32, bitcast=True), (is_active & (lane == 0)).to(gl.int32)
        gl.inline_asm_elementwise(
            send, "=r,l,r,r", [at + (k * FORM.blocks + here), word, is_sender], gl.int32, False, 1
        )

    EACH: gl.constexpr = 1 << _log2((FORM.blocks + LANES - 1) // LANES)  # neighbouring blocks that a lane reads
    groups = _wait_for_blocks(at, lane * EACH, is_active, len(own), EACH, FORM)
    for level in gl.static_range(_log2(EACH)):
        fewer = ()
        for k in gl.static_range(0, len(groups), 2):
            first = (lane * EACH + (k << level)) * UNITS
            fewer += (_merged(groups[k], groups[k + 1], first, UNITS << level, len(extras), FORM),)
        groups = fewer
    group = groups[0]
    for level in gl.static_range(_log2(LANES)):
        other = _from_lane(group, 1 << level)
        group = _merged(group, other, lane * (EACH * UNITS), EACH * UNITS << level, len(extras), FORM)
    if UNITS > LANES:
        group = [gl.join(each, each).reshape(active.shape) for each in group]
    return [gl.convert_layout(each, active.type.layout, assert_trivial=True) for each in group]
