"""Powers of two that take a float32 h into float16's range, found within a warp, so without a barrier.

An exponent is kept in its place in a float32's bits, and is odd, so that the ratio of two scales has a square root.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import LEAST_EXPONENT


@gluon.jit
def largest_exponent(own: gl.tensor, group: gl.tensor, GROUPS: gl.constexpr) -> gl.tensor:
    """Among a warp's lanes in the same group, of which there are at least two. Infinities and NaN are on top.

    A whole warp's maximum is one instruction, and those of the groups overlap. Shuffles would wait for each other.
    One `lop3` gives (bits & kept) | added: in the group the exponent made odd, and elsewhere the least one.
    """
    ptx: gl.constexpr = "{ .reg .b32 own; lop3.b32 own, $1, $2, $3, 0xEA; redux.sync.max.s32 $0, own, 0xFFFFFFFF; }"
    bits, largest = own.to(gl.int32, bitcast=True), group
    for k in gl.static_range(GROUPS):
        kept, added = gl.where(group == k, 0xFF << 23, 0), gl.where(group == k, 1 << 23, LEAST_EXPONENT)
        found = gl.inline_asm_elementwise(ptx, "=r,r,r,r", [bits, kept, added], gl.int32, False, 1)
        largest = found if k == 0 else gl.where(group == k, found, largest)
    return largest


@gluon.jit
def maximum_of(values: gl.tuple) -> gl.tensor:
    """As a tree, whose branches do not wait for each other."""
    if len(values) == 1:
        return values[0]
    else:
        half: gl.constexpr = len(values) // 2
        return gl.maximum(maximum_of(values[:half]), maximum_of(values[half:]))
