"""What both kinds of resident kernel share: indices and scaling.

float32 runs at TF32 accuracy in float16's space: both have 10 mantissa bits, so a block's weights and each sample's
vector are scaled by a power of two before they are rounded, and the float32 product is scaled back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LEAST_EXPONENT = gl.constexpr(15 << 23)  # whose scale is the largest that a float32 holds


@gluon.constexpr_function
def operand_type(stored: gl.dtype) -> gl.dtype:
    return gl.float16 if stored == gl.float32 else stored


@gluon.constexpr_function
def neighbours(layout: gl.DistributedLinearLayout | gl.SliceLayout) -> int:
    """The units of one sample that a thread holds, in a layout of [samples, units]."""
    if isinstance(layout, gl.SliceLayout):
        return layout.parent.size_per_thread[-1]
    return 1 << sum(unit > 0 for _, unit in layout.reg_bases)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def own_direction(FORM: gl.constexpr) -> gl.tensor:
    """With a single direction, the grid's second axis is free for a wavefront's layers."""
    return gl.program_id(1) if FORM.directions > 1 else gl.to_tensor(0)


@gluon.jit
def largest_bits(values: gl.tuple) -> gl.tensor:
    """The largest magnitude at each position, as integers that order like the floats, with NaN on top."""
    magnitudes = [value.to(gl.int32, bitcast=True) & 0x7FFFFFFF for value in values]
    largest = magnitudes[0]
    for k in gl.static_range(1, len(values)):
        largest = gl.maximum(largest, magnitudes[k])
    return largest


@gluon.jit
def largest_of_all(values: gl.tuple) -> gl.tensor:
    return gl.max(gl.max(largest_bits(values), 1), 0)


@gluon.jit
def scale_for(exponent: gl.tensor) -> gl.tensor:
    """Takes a value with that exponent, in its place in a float32's bits, to just below 2^15."""
    return ((254 << 23) - (exponent - (14 << 23))).to(gl.float32, bitcast=True)


@gluon.jit
def unscale_for(exponent: gl.tensor) -> gl.tensor:
    return (exponent - (14 << 23)).to(gl.float32, bitcast=True)


@gluon.jit
def scales(largest: gl.tensor) -> gl.tuple:
    """The power of two that takes a magnitude into [2^14, 2^15), and its inverse. Finite for 0, inf and NaN."""
    exponent = gl.maximum(largest & 0x7F800000, LEAST_EXPONENT)
    return scale_for(exponent), unscale_for(exponent)
