"""The matrix product of the plain Triton kernels."""

import triton
import triton.language as tl

from ..buffers import Input

# Adds half of TF32's last place, so that the tensor cores, which drop the 13 bits below it, round to the nearest.
# `cvt.rna.tf32` does the same with a predicate for each value, and a warp has too few of those to keep busy.
_ADD_HALF_A_PLACE = tl.constexpr(
    "{ .reg .b32 power; and.b32 power, $1, 0xFF800000; fma.rn.f32 $0, power, 0f3A000000, $1; }"
)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Truncation alone is biased, and the bias would grow with every step."""
    return tl.inline_asm_elementwise(_ADD_HALF_A_PLACE, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def as_parts(x: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """What the tensor cores take for x. Exact float32 is the sum of two TF32 values, a large one and a small one."""
    x = x.to(FORM.dtype)
    if FORM.dtype != tl.float32:
        parts = (x,)
    elif FORM.exact:
        large = (_round_to_tf32(x).to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        parts = (large, x - large)
    else:
        parts = (_round_to_tf32(x),)
    return parts


@triton.jit
def dot_parts(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    if len(left) == 1:
        total = tl.dot(left[0], right[0], total, input_precision="tf32")
    else:
        small = tl.dot(left[0], right[1], tl.dot(left[1], right[0], input_precision="tf32"), input_precision="tf32")
        small = tl.where(small == small, small, 0.0)  # the small part of an infinity is NaN
        total += tl.dot(left[0], right[0], small, input_precision="tf32")  # the tensor cores' own sum truncates
    return total


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """In the layer's type and precision, whatever the operands are stored in."""
    return dot_parts(as_parts(left, FORM), as_parts(right, FORM), total)


@triton.jit
def depth_indices(total: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """Of the first piece. A total of [splits, rows, columns] has a partial sum for each share of a piece."""
    if len(total.shape) == 3:  # a reshape would hide from the compiler that a share is contiguous
        SHARE: tl.constexpr = PIECE // total.shape[0]
        k = tl.arange(0, total.shape[0])[:, None] * SHARE + tl.arange(0, SHARE)
    else:
        k = tl.arange(0, PIECE)
    return k


@triton.jit
def add_product(
    total: tl.tensor,
    left: tl.tensor,
    left_mask: tl.tensor,
    left_stride: tl.tensor,
    right: tl.tensor,
    right_mask: tl.tensor,
    right_stride: tl.tensor,
    depth: tl.tensor,
    PIECE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """total + left @ right.

    `left` points to [rows, 1] and `right` to [1, columns]. The strides lead along the `depth` that is summed.
    """
    k = depth_indices(total, PIECE)
    across, down = tl.expand_dims(k, -2), tl.expand_dims(k, -1)
    left, right = left + across * left_stride, right + down * right_stride
    for start in range(0, depth, PIECE):
        rest = depth - start
        pieces = tl.load(left, left_mask & (across < rest), 0.0), tl.load(right, right_mask & (down < rest), 0.0)
        total = dot(pieces[0], pieces[1], total, FORM)
        left, right = left + PIECE * left_stride, right + PIECE * right_stride
    return total


@triton.jit
def in_vectors(features: tl.tensor, x: Input, VECTOR: tl.constexpr) -> tl.tuple:
    """The same, in a way that shows the compiler that the sizes are multiples of VECTOR."""
    return features // VECTOR * VECTOR, Input(
        x.at, x.step_stride // VECTOR * VECTOR, x.sample_stride // VECTOR * VECTOR
    )


@triton.jit
def input_rows(x: Input, row: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return x.at + ((row // batch) * x.step_stride + (row % batch) * x.sample_stride)
