"""The matrix product of the plain Triton kernels."""

import triton
import triton.language as tl

from ..buffers import Input


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """In the layer's type and precision, whatever the operands are stored in."""
    left, right = left.to(FORM.dtype), right.to(FORM.dtype)
    if FORM.dtype != tl.float32:
        total = tl.dot(left, right, total)
    elif FORM.exact:
        total = tl.dot(left, right, total, input_precision="tf32x3")
    else:  # the tensor cores truncate, and that bias would grow with every step
        total = tl.dot(_round_to_tf32(left), _round_to_tf32(right), total, input_precision="tf32")
    return total


@triton.jit
def add_products(
    totals: tl.tuple,
    left: tl.tensor,
    left_mask: tl.tensor,
    left_stride: tl.tensor,
    rights: tl.tuple,
    right_mask: tl.tensor,
    right_stride: tl.tensor,
    depth: tl.tensor,
    PIECE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """totals[n] + left @ rights[n].

    `left` points to [rows, 1] and each of `rights` to [1, columns]. The strides lead along the `depth` that is summed.
    """
    k = tl.arange(0, PIECE)
    left, rights = left + k[None, :] * left_stride, [right + k[:, None] * right_stride for right in rights]
    for start in range(0, depth, PIECE):
        within = k < depth - start
        piece = tl.load(left, left_mask & within[None, :], 0.0)
        updated = ()
        for n in tl.static_range(len(rights)):
            updated += (dot(piece, tl.load(rights[n], right_mask & within[:, None], 0.0), totals[n], FORM),)
        totals = updated
        left, rights = left + PIECE * left_stride, [at + PIECE * right_stride for at in rights]
    return totals


@triton.jit
def in_vectors(features: tl.tensor, x: Input, VECTOR: tl.constexpr) -> tl.tuple:
    """The same, in a way that shows the compiler that the sizes are multiples of VECTOR."""
    return features // VECTOR * VECTOR, Input(
        x.at, x.step_stride // VECTOR * VECTOR, x.sample_stride // VECTOR * VECTOR
    )


@triton.jit
def input_rows(x: Input, row: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return x.at + ((row // batch) * x.step_stride + (row % batch) * x.sample_stride)
