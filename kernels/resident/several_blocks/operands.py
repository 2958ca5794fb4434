"""The matmul's layouts, and its right operand: a tile's vectors, rounded to 16 bits."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import operand_type, scales


class Received(NamedTuple):
    """A tile's h, and for a float32 layer the factors that undo its scaling, which are of one kind or the other."""

    chunks: gl.tuple  # right operands
    of_warps: gl.tuple  # [splits, samples], for the warps' partial sums: one for each chunk, or one for all
    of_samples: gl.tuple  # [samples], for the whole sums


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
    # Only a reduction over all 32 lanes is one instruction, so count the lanes that repeat.
    if len(bits.shape) == 2 and bits.shape[1] == 16:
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
