"""Adding up [parts, samples, units] partial sums, which different warps hold, through shared memory.

The sums come out in the layout of the cell update. There a warp has one of the tile's eight samples, so that its
accesses coalesce and the sample's largest value takes a single instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .operands import allocate_each, powers_of_two

SAMPLES = gl.constexpr(8)


@gluon.constexpr_function
def cell_layout(parts: int, units: int) -> gl.SliceLayout:
    """[samples, units]: the layout in which a thread holds all the parts of its elements, less that axis."""
    return gl.SliceLayout(0, gl.BlockedLayout([parts, 1, max(1, units // 32)], [1, 1, 32], [1, 8, 1], [2, 1, 0]))


@gluon.constexpr_function
def _joins(count: int, units: int) -> bool:
    """Whether the gates go side by side, for a thread to move four at once. With 64 units it already moves pairs."""
    return count in (3, 4) and units < 64


@gluon.constexpr_function
def _separate_memory(parts: int, units: int) -> gl.SharedLinearLayout:
    """[parts, samples, units]. An mma's lanes hold eight units of every second sample: spread those over the banks."""
    rows = [[0, sample, sample // 2 * 8 % units] for sample in powers_of_two(8)]
    if units == 16:  # a row covers half the banks, so samples four apart go side by side
        rows.reverse()
    columns = [[0, 0, unit] for unit in powers_of_two(units)]
    return gl.SharedLinearLayout(columns + rows + [[part, 0, 0] for part in powers_of_two(parts)])


@gluon.constexpr_function
def _joined_memory(parts: int, units: int) -> gl.SharedLinearLayout:
    """[parts, samples, units, 2, 2]. Eight lanes store at a time: two units of every second sample."""
    gates = [[0, 0, 0, 0, 1], [0, 0, 0, 1, 0]]
    columns = [[0, 0, unit, 0, 0] for unit in powers_of_two(units)]
    rows = [[0, sample, sample // 2 * 2, 0, 0] for sample in powers_of_two(8)]
    return gl.SharedLinearLayout(gates + columns + rows + [[part, 0, 0, 0, 0] for part in powers_of_two(parts)])


@gluon.constexpr_function
def _joined_layout(parts: int, units: int) -> gl.BlockedLayout:
    """With 16 units, each half of a warp reads half of the parts."""
    halves = 32 // units
    return gl.BlockedLayout([parts // halves, 1, 1, 2, 2], [halves, 1, units, 1, 1], [1, 8, 1, 1, 1], [4, 3, 2, 0, 1])


@gluon.jit
def allocate_partials(COUNT: gl.constexpr, PARTS: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """For COUNT sums at once."""
    if _joins(COUNT, TILING.units):
        buffers = allocate_each(
            1, gl.float32, (PARTS, SAMPLES, TILING.units, 2, 2), _joined_memory(PARTS, TILING.units)
        )
    else:
        buffers = allocate_each(
            COUNT, gl.float32, (PARTS, SAMPLES, TILING.units), _separate_memory(PARTS, TILING.units)
        )
    return buffers


@gluon.jit
def add_parts(parts: gl.tuple, buffers: gl.tuple, cell: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    if _joins(len(parts), TILING.units):
        buffers[0].store(gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[len(parts) - 1])))
        even, odd = gl.split(gl.sum(buffers[0].load(_joined_layout(parts[0].shape[0], TILING.units)), 0))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        sums = (first, second, third, fourth)[: len(parts)]
    else:
        for k in gl.static_range(len(parts)):
            buffers[k].store(parts[k])
        sums = [gl.sum(buffer.load(cell.parent), 0) for buffer in buffers]
    return [gl.convert_layout(each, cell, assert_trivial=True) for each in sums]
