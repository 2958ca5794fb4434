"""The matmul's operands: a block's weights on the left, and a tile's vectors on the right."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import indices, largest_of_all, operand_type, scales


@gluon.constexpr_function
def mma_layout(splits: int, warps: int) -> gl.NVMMADistributedLayout:
    """[splits, weight rows, samples]. The samples are the narrow side of the instruction, so few are padding."""
    return gl.NVMMADistributedLayout([2, 0], [splits, warps // splits, 1], [1, 16, 8])


@gluon.constexpr_function
def right_layout(splits: int, warps: int) -> gl.DotOperandLayout:
    """[splits, depth, samples]."""
    return gl.DotOperandLayout(1, mma_layout(splits, warps), 2)


@gluon.constexpr_function
def powers_of_two(below: int) -> list[int]:
    return [1 << bit for bit in range(below.bit_length() - 1)]


@gluon.constexpr_function
def _operand_memory(splits: int, depth: int, samples: int) -> gl.SharedLinearLayout:
    """[splits, depth, samples] in 16 bits, with no bank conflicts: a row for each sample, swizzled by 16 bytes."""
    columns = [(n, 0) for n in powers_of_two(splits * depth)]
    rows = [(sample // max(1, 64 // (splits * depth)) * 8, sample) for sample in powers_of_two(samples)]
    return gl.SharedLinearLayout([[n // depth, n % depth, sample] for n, sample in columns + rows])


@gluon.jit
def allocate_each(COUNT: gl.constexpr, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Separate buffers: the compiler puts a barrier between any two accesses to parts of a single one."""
    buffers = ()
    for _ in gl.static_range(COUNT):
        buffers += (gl.allocate_shared_memory(dtype, shape, layout),)
    return buffers


@gluon.jit
def allocate_operands(
    COUNT: gl.constexpr, stored: gl.constexpr, SPLITS: gl.constexpr, WIDTH: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    depth: gl.constexpr = WIDTH // SPLITS
    layout: gl.constexpr = _operand_memory(SPLITS, depth, TILING.samples)
    return allocate_each(COUNT, operand_type(stored), (SPLITS, depth, TILING.samples), layout)


@gluon.jit
def _largest_in_warp(values: gl.tuple) -> gl.tensor:
    """As `largest_bits`, but along the second axis, which lies within a warp. NaN is passed over."""
    largest = gl.abs(values[0])
    for k in gl.static_range(1, len(values)):
        largest = gl.maximum(largest, gl.abs(values[k]))
    bits = largest.to(gl.int32, bitcast=True)
    if (
        len(bits.shape) == 2 and bits.shape[1] == 16
    ):  # only a reduction over all 32 lanes is one instruction, so count the lanes that repeat
        bits = _with_repeating_lanes(bits)
    by_sample: gl.constexpr = gl.SliceLayout(1, largest.type.layout)
    return gl.convert_layout(gl.max(bits, 1), by_sample, assert_trivial=True)


@gluon.jit
def _with_repeating_lanes(values: gl.tensor) -> gl.tensor:
    """From [warps, 16], which both halves of each warp hold, to [warps, 32]."""
    WARPS: gl.constexpr = values.shape[0]
    halves: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 2, 16], [WARPS, 1, 1], [2, 1, 0])
    values = gl.convert_layout(values, gl.SliceLayout(1, halves), assert_trivial=True)[:, None, :]
    return gl.broadcast(values, gl.full((WARPS, 2, 16), 0, gl.int32, halves))[0].reshape(WARPS, 32)


@gluon.jit
def round_operands(values: gl.tuple, stored: gl.constexpr) -> gl.tuple:
    """float32 tensors in the matmul's type, and the factors that undo their scaling, which is along the second axis."""
    unscale = 1.0
    if stored == gl.float32:
        scale, unscale = scales(_largest_in_warp(values))
        values = [value * gl.expand_dims(scale, 1) for value in values]
    return [value.to(operand_type(stored)) for value in values], unscale


@gluon.jit
def as_right_operand(values: gl.tensor, SPLITS: gl.constexpr) -> gl.tensor:
    """[samples, n] to [SPLITS, n / SPLITS, samples]."""
    return values.reshape(values.shape[0], SPLITS, values.shape[1] // SPLITS).permute(1, 2, 0)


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
            largest = gl.maximum(largest, largest_of_all(pieces))
        scale, unscale = scales(largest)
    weights = ()
    for start in gl.static_range(0, PIECES, AT_ONCE):
        loaded = _load_pieces(w_hh, unit0, start, min(AT_ONCE, PIECES - start), FORM, TILING)
        if FORM.dtype == gl.float32:
            loaded = [w * scale for w in loaded]
        loaded = [w.to(operand_type(FORM.dtype)) for w in loaded]
        weights += [_as_left_operand(w.permute(1, 0) if TRANSPOSE else w, SPLITS, TILING) for w in loaded]
    return weights, unscale
