"""Which thread holds which value.

A matrix instruction multiplies [16, 16] by [16, 8]. Call each four lanes of a warp a quad. Lane q of quad n holds

    of the right operand    rows 2q, 2q + 1, 2q + 8 and 2q + 9 of column n
    of the result           columns 2q and 2q + 1 of rows n and n + 8

The eight columns are shared out among the block's 2, 4 or 8 samples, in order. The cell is computed where the values
already are: forward in the result's lanes, backward in the right operand's. The weights are shuffled so that a
thread's rows are neighbouring units, which one access reads or writes.

A linear layout lists, for each bit of a register's, a lane's and a warp's number, the [sample, unit] that it adds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import indices


@gluon.constexpr_function
def mma_layout(warps: int) -> gl.NVMMADistributedLayout:
    """[warps, 16, 8]: each warp has a product of its own."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def right_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, mma_layout(warps), 2)


@gluon.constexpr_function
def _tile_layout(
    registers: list[list[int]], lanes: list[list[int]], samples: int, units: int
) -> gl.DistributedLinearLayout:
    if samples == 2:  # as for four, but the lanes of two samples share one, and each keeps one unit of a pair
        registers, lanes = [], [[sample // 2, unit + sample % 2] for sample, unit in lanes]
    warps = [[0, unit] for unit in (16, 32, 64) if unit < units]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [samples, units])


@gluon.constexpr_function
def forward_layout(samples: int, units: int) -> gl.DistributedLinearLayout:
    """[samples, units]. Quad n holds units 2n and 2n + 1 of its warp's 16, and lane q the samples of its columns."""
    if samples == 8:
        return _tile_layout([[0, 1], [1, 0]], [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]], samples, units)
    return _tile_layout([[0, 1]], [[1, 0], [2, 0], [0, 2], [0, 4], [0, 8]], samples, units)


@gluon.constexpr_function
def backward_layout(samples: int, units: int) -> gl.DistributedLinearLayout:
    """[samples, units]. Quad n holds the sample of column n. Its columns share out units 4q to 4q + 3 in lane q."""
    if samples == 8:
        return _tile_layout([[0, 1], [0, 2]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], samples, units)
    return _tile_layout([[0, 1]], [[0, 4], [0, 8], [0, 2], [1, 0], [2, 0]], samples, units)


@gluon.jit
def in_layout(values: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Only names the layout anew: it fails to compile if any value would have to leave its thread."""
    return gl.convert_layout(values, layout, assert_trivial=True)


@gluon.jit
def one_of_each_pair(twice: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """From [4, units], with each of two samples twice, to [2, units]. The first copy gives the even units."""
    units: gl.constexpr = twice.shape[1]
    given: gl.constexpr = twice.type.layout
    copy = gl.broadcast(indices(4, units, given)[0] % 2, twice)[0]
    even, odd = gl.split(twice.reshape(2, 2, units // 2, 2))
    kept = gl.where(gl.split(copy.reshape(2, 2, units // 2, 2))[0] == 0, even, odd)
    return in_layout(kept.permute(0, 2, 1).reshape(2, units), layout)


@gluon.jit
def for_result_columns(values: gl.tensor) -> gl.tensor:
    """From [warps, 8], in the quads that hold the right operand's columns, to the same columns of a result."""
    warps: gl.constexpr = values.shape[0]
    ptx: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xFFFFFFFF;"
    by_lane: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 8, 4], [warps, 1, 1], [2, 1, 0])
    lane = indices(8, 4, gl.SliceLayout(0, by_lane))[1][None, :, :]
    own = in_layout(values, gl.SliceLayout(2, by_lane))[:, :, None]
    even, odd = [gl.inline_asm_elementwise(ptx, "=r,r,r", [own, 8 * lane + k], gl.float32, False, 1) for k in (0, 4)]
    row = gl.join(even, odd).reshape(warps, 8, 8)
    return in_layout(gl.join(row, row).permute(0, 3, 1, 2).reshape(warps, 16, 8), mma_layout(warps))
