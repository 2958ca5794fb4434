"""What the two resident kernels share: layouts, the block's weights, scaling and prefetching.

float32 runs at TF32 accuracy in float16's space: both have 10 mantissa bits, so a block's weights and each sample's
vector are scaled by a power of two before they are rounded, and the float32 product is scaled back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...call import Sequences
from ..step.tiles import Tile, make_tile
from .exchange import constraints

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.6 has only the second name


@gluon.constexpr_function
def summing_layout(parts: int, samples: int, units: int, warps: int) -> gl.BlockedLayout:
    """[parts, samples, units], with a thread holding all the parts of its elements.

    Less its first axis, it is the layout of the cell update. A warp stays within one sample, so that its accesses
    coalesce and the sample's largest value takes a single instruction.
    """
    across = min(samples, warps)
    vector = max(1, units * across // (32 * warps))
    return gl.BlockedLayout([parts, 1, vector], [1, 1, 32], [1, across, warps // across], [2, 1, 0])


@gluon.constexpr_function
def mma_layout(splits: int, warps: int) -> gl.NVMMADistributedLayout:
    """[splits, weight rows, samples]. The samples are the narrow side of the instruction, so few are padding."""
    return gl.NVMMADistributedLayout([2, 0], [splits, warps // splits, 1], [1, 16, 8])


@gluon.constexpr_function
def _powers_of_two(below: int) -> list[int]:
    return [1 << bit for bit in range(below.bit_length() - 1)]


@gluon.constexpr_function
def _operand_memory(splits: int, depth: int, samples: int) -> gl.SharedLinearLayout:
    """[splits, depth, samples] in 16 bits, with no bank conflicts: a row for each sample, swizzled by 16 bytes."""
    columns = [(n, 0) for n in _powers_of_two(splits * depth)]
    rows = [(sample // max(1, 64 // (splits * depth)) * 8, sample) for sample in _powers_of_two(samples)]
    return gl.SharedLinearLayout([[n // depth, n % depth, sample] for n, sample in columns + rows])


@gluon.constexpr_function
def _partial_memory(parts: int, samples: int, units: int) -> gl.SharedLinearLayout:
    """[parts, samples, units] in float32. An mma's lanes hold eight units of every second sample: spread those."""
    rows = [[0, sample, sample // 2 * 8 % units] for sample in _powers_of_two(samples)]
    if units == 16:  # a row covers half the banks, so samples four apart go side by side
        rows.reverse()
    columns = [[0, 0, unit] for unit in _powers_of_two(units)]
    return gl.SharedLinearLayout(columns + rows + [[part, 0, 0] for part in _powers_of_two(parts)])


@gluon.constexpr_function
def _operand_type(stored: gl.dtype) -> gl.dtype:
    return gl.float16 if stored == gl.float32 else stored


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def allocate_operands(
    COUNT: gl.constexpr, stored: gl.constexpr, SPLITS: gl.constexpr, WIDTH: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    depth: gl.constexpr = WIDTH // SPLITS
    layout: gl.constexpr = _operand_memory(SPLITS, depth, TILING.samples)
    return _allocate_each(COUNT, _operand_type(stored), (SPLITS, depth, TILING.samples), layout)


@gluon.jit
def allocate_partials(COUNT: gl.constexpr, PARTS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    return _allocate_each(
        COUNT, gl.float32, (PARTS, TILING.samples, TILING.units), _partial_memory(PARTS, TILING.samples, TILING.units)
    )


@gluon.jit
def _allocate_each(COUNT: gl.constexpr, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Separate buffers: the compiler puts a barrier between any two accesses to parts of a single one."""
    buffers = ()
    for _ in gl.static_range(COUNT):
        buffers += (gl.allocate_shared_memory(dtype, shape, layout),)
    return buffers


@gluon.jit
def add_parts(buffer: gl.shared_memory_descriptor, cell: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(buffer.load(cell.parent), 0), cell, assert_trivial=True)


@gluon.jit
def _largest(values: gl.tuple) -> gl.tensor:
    """The largest magnitude at each position, as integers that order like the floats, with NaN on top."""
    magnitudes = [value.to(gl.int32, bitcast=True) & 0x7FFFFFFF for value in values]
    largest = magnitudes[0]
    for k in gl.static_range(1, len(values)):
        largest = gl.maximum(largest, magnitudes[k])
    return largest


@gluon.jit
def _largest_of_all(values: gl.tuple) -> gl.tensor:
    return gl.max(gl.max(_largest(values), 1), 0)


@gluon.jit
def _scales(largest: gl.tensor) -> gl.tuple:
    """The power of two that takes a magnitude into [2^14, 2^15), and its inverse. Finite for 0, inf and NaN."""
    exponent = gl.maximum(largest & 0x7F800000, 15 << 23) - (14 << 23)
    return ((254 << 23) - exponent).to(gl.float32, bitcast=True), exponent.to(gl.float32, bitcast=True)


@gluon.jit
def round_operands(values: gl.tuple, stored: gl.constexpr) -> gl.tuple:
    """[samples, n] float32 tensors in the matmul's type, and the factor for each sample that undoes their scaling."""
    unscale = 1.0
    if stored == gl.float32:
        scale, unscale = _scales(gl.max(_largest(values), 1))
        values = [value * scale[:, None] for value in values]
    return [value.to(_operand_type(stored)) for value in values], unscale


@gluon.jit
def _load_pieces(
    w_hh: gl.tensor, unit0: gl.tensor, first: gl.tensor, COUNT: gl.constexpr, FORM: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """A piece is [units, chunk] of one gate. They are numbered by chunk, then by gate."""
    lanes: gl.constexpr = TILING.chunk // 4
    row, column = indices(
        TILING.units, TILING.chunk, gl.BlockedLayout([1, 4], [32 // lanes, lanes], [TILING.warps, 1], [1, 0])
    )
    row += unit0
    pieces = ()
    for k in gl.static_range(COUNT):
        columns = (first + k) // FORM.gates * TILING.chunk + column
        at = w_hh + ((first + k) % FORM.gates * FORM.hidden + row) * FORM.hidden + columns
        pieces += (gl.load(at, (row < FORM.hidden) & (columns < FORM.hidden), 0.0),)
    return pieces


@gluon.jit
def _as_left_operand(w: gl.tensor, SPLITS: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    split = w.reshape(w.shape[0], SPLITS, w.shape[1] // SPLITS).permute(1, 0, 2)
    return gl.convert_layout(split, gl.DotOperandLayout(0, mma_layout(SPLITS, TILING.warps), 2))


@gluon.jit
def hold_weights(
    w_hh: gl.tensor,
    unit0: gl.tensor,
    SPLITS: gl.constexpr,
    TRANSPOSE: gl.constexpr,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The rows of W_hh for the block's units as left operands, one a piece, and the factor that unscales them."""
    PIECES: gl.constexpr = TILING.chunks * FORM.gates
    # As many loads in flight as 64 registers hold. With fewer, short sequences wait on them; more would spill.
    AT_ONCE: gl.constexpr = min(PIECES, 64 * 32 * TILING.warps // (TILING.units * TILING.chunk))
    scale, unscale = 1.0, 1.0
    if FORM.dtype == gl.float32:
        largest = 1
        for first in range(0, PIECES, AT_ONCE):
            pieces = _load_pieces(w_hh, unit0, first, AT_ONCE, FORM, TILING)
            largest = gl.maximum(largest, _largest_of_all(pieces))
        scale, unscale = _scales(largest)
    weights = ()
    for start in gl.static_range(0, PIECES, AT_ONCE):
        loaded = _load_pieces(w_hh, unit0, start, min(AT_ONCE, PIECES - start), FORM, TILING)
        if FORM.dtype == gl.float32:
            loaded = [w * scale for w in loaded]
        loaded = [w.to(_operand_type(FORM.dtype)) for w in loaded]
        weights += [_as_left_operand(w.permute(1, 0) if TRANSPOSE else w, SPLITS, TILING) for w in loaded]
    return weights, unscale


@gluon.jit
def as_right_operand(values: gl.tensor, SPLITS: gl.constexpr) -> gl.tensor:
    """[samples, n] to [SPLITS, n / SPLITS, samples]."""
    return values.reshape(values.shape[0], SPLITS, values.shape[1] // SPLITS).permute(1, 2, 0)


@gluon.jit
def make_tiles(
    direction: gl.tensor,
    first: gl.tensor,
    sample: gl.tensor,
    unit: gl.tensor,
    sequences: Sequences,
    steps: gl.tensor,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The tiles that a block takes turns on, and the number of steps that any of their samples needs."""
    starts = (first, first + TILING.samples, first + 2 * TILING.samples, first + 3 * TILING.samples)
    tiles = [
        make_tile(direction, start, sample, unit, sequences, steps, batch, FORM) for start in starts[: TILING.tiles]
    ]
    if sequences.lengths is not None:
        steps = _largest_of_all([tile.length for tile in tiles])
    return tiles, steps


@gluon.jit
def tile_at_turn(
    tiles: gl.tuple,
    k: gl.tensor,
    sequences: Sequences,
    steps: gl.tensor,
    batch: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> Tile:
    """Worked out anew: unrolling the turns would keep every tile's addresses in registers."""
    tile = tiles[0]
    if TILING.tiles > 1:
        first = tile.first.to(gl.int32) + k * TILING.samples
        tile = make_tile(tile.direction, first, tile.sample, tile.unit, sequences, steps, batch, FORM)
    return tile


@gluon.constexpr_function
def _prefetch_ptx(vector: int) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, ${2 * vector}, 0; @p prefetch.global.L2 [${vector}]; }}"


@gluon.jit
def prefetch_each(ats: gl.tuple, mask: gl.tensor) -> gl.tuple:
    """Like `load_each`, but only as far as L2. It takes no registers, and no poll has to queue behind it."""
    vector: gl.constexpr = ats[0].type.layout.parent.size_per_thread[2]
    for k in gl.static_range(len(ats)):
        operands = [ats[k], mask.to(gl.int32)]
        gl.inline_asm_elementwise(
            _prefetch_ptx(vector), constraints(vector, vector, vector), operands, gl.int32, False, vector
        )
    return ats
