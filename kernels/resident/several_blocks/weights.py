"""The matmul's left operands: a block's rows of W_hh, in registers and, beyond what those hold, in shared memory.

A piece is [units, chunk] of one gate. The pieces are numbered by chunk, then by gate.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import indices, largest_of_all, operand_type, scales
from .operands import mma_layout


@gluon.jit
def nth_chunk(n: gl.tensor, BACKWARD: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    """Backward, a cluster's blocks start with different chunks, so that they do not all send to the same ones."""
    return (n + gl.program_id(0)) % TILING.chunks if BACKWARD and TILING.in_cluster else n


@gluon.jit
def _load_pieces(
    w_hh: gl.tensor,
    unit0: gl.tensor,
    first: gl.tensor,
    COUNT: gl.constexpr,
    BACKWARD: gl.constexpr,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    lanes: gl.constexpr = TILING.chunk // 4
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [32 // lanes, lanes], [TILING.warps, 1], [1, 0])
    row, column = indices(TILING.units, TILING.chunk, layout)
    row += unit0
    pieces = ()
    for k in gl.static_range(COUNT):
        columns = nth_chunk((first + k) // FORM.gates, BACKWARD, TILING) * TILING.chunk + column
        at = w_hh + ((first + k) % FORM.gates * FORM.hidden + row) * FORM.hidden + columns
        pieces += (gl.load(at, (row < FORM.hidden) & (columns < FORM.hidden), 0.0),)
    return pieces


@gluon.constexpr_function
def _left_layout(splits: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, mma_layout(splits, warps), 2)


@gluon.jit
def _as_left_operand(w: gl.tensor, SPLITS: gl.constexpr, BACKWARD: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    if BACKWARD:
        w = w.permute(1, 0)
    if BACKWARD and TILING.in_cluster:  # so that rows n and n + 8 of a result, which one thread holds, are neighbours
        w = w.reshape(TILING.chunk // 16, 8, 2, TILING.units).permute(0, 2, 1, 3).reshape(TILING.chunk, TILING.units)
    split = w.reshape(w.shape[0], SPLITS, w.shape[1] // SPLITS).permute(1, 0, 2)
    return gl.convert_layout(split, _left_layout(SPLITS, TILING.warps))


@gluon.constexpr_function
def _as_in_registers(layout: gl.DistributedLinearLayout) -> gl.SharedLinearLayout:
    """Each thread's values stay together, 16 bytes at a time, and the lanes follow each other."""
    return gl.SharedLinearLayout([*layout.reg_bases[:3], *layout.lane_bases, *layout.warp_bases, *layout.reg_bases[3:]])


@gluon.jit
def _park(w: gl.tensor) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = _as_in_registers(gl.to_linear_layout(w.type.layout, w.shape))
    return gl.allocate_shared_memory(w.dtype, w.shape, layout, w)


@gluon.constexpr_function
def _is_parked(piece: int, pieces: int, parked: int) -> bool:
    """They are spread evenly, so that reading them overlaps the matrix instructions of the others."""
    return (piece + 1) * parked // pieces > piece * parked // pieces


@gluon.jit
def hold_weights(
    w_hh: gl.tensor,
    unit0: gl.tensor,
    SPLITS: gl.constexpr,
    BACKWARD: gl.constexpr,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """The pieces for `piece_of`, transposed if BACKWARD, and the factor that unscales them."""
    PIECES: gl.constexpr = TILING.chunks * FORM.gates
    # As many loads in flight as 64 registers hold. With fewer, short sequences wait on them; more would spill.
    AT_ONCE: gl.constexpr = min(PIECES, 64 * 32 * TILING.warps // (TILING.units * TILING.chunk))
    scale, unscale = 1.0, 1.0
    if FORM.dtype == gl.float32:
        largest = 1
        for first in range(0, PIECES, AT_ONCE):
            pieces = _load_pieces(w_hh, unit0, first, AT_ONCE, BACKWARD, FORM, TILING)
            largest = gl.maximum(largest, largest_of_all(pieces))
        scale, unscale = scales(largest)
    held = ()
    for start in gl.static_range(0, PIECES, AT_ONCE):
        loaded = _load_pieces(w_hh, unit0, start, min(AT_ONCE, PIECES - start), BACKWARD, FORM, TILING)
        if FORM.dtype == gl.float32:
            loaded = [w * scale for w in loaded]
        loaded = [w.to(operand_type(FORM.dtype)) for w in loaded]
        for k in gl.static_range(len(loaded)):
            operand = _as_left_operand(loaded[k], SPLITS, BACKWARD, TILING)
            if _is_parked(start + k, PIECES, TILING.parked):
                held += (_park(operand),)
            else:
                held += (operand,)
    return held, unscale


@gluon.jit
def piece_of(held: gl.tuple, INDEX: gl.constexpr, SPLITS: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    if _is_parked(INDEX, len(held), TILING.parked):
        return held[INDEX].load(_left_layout(SPLITS, TILING.warps))
    else:
        return held[INDEX]
