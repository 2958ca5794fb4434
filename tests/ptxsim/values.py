"""Register bits to numbers and back. A register is an int64; a number is an int64 or a float64."""

import math

import numba
import numpy as np

from .isa import BRAIN, SIGNED, TENSOR_FLOAT, WIDTH

# Nothing in the interpreter allocates, and without reference counts it runs several times faster.
compiled = numba.njit(cache=True, error_model="numpy", _nrt=False)


@compiled
def low_bits(value, width):
    return value if width >= 64 else value & ((1 << width) - 1)


@compiled
def to_integer(bits, kind):
    spare = 64 - (kind & WIDTH)
    return bits << spare >> spare if kind & SIGNED else low_bits(bits, kind & WIDTH)


@compiled
def to_float(bits, kind):
    if kind & WIDTH == 64:
        return np.int64(bits).view(np.float64)
    if kind & BRAIN:
        bits <<= 16
    elif kind & TENSOR_FLOAT:
        bits &= 0xFFFFE000
    elif kind & WIDTH == 16:
        exponent = 0x7F800000 if bits & 0x7C00 == 0x7C00 else 0
        shifted = np.uint32((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13 | exponent)
        return np.float64(np.uint32(shifted).view(np.float32)) * 2.0**112
    return np.float64(np.uint32(bits).view(np.float32))


@compiled
def from_float(value, kind):
    """Rounds to nearest. Like the GPU, gives every NaN result the pattern 0x7FF..F."""
    width = kind & WIDTH
    if value != value:
        return (1 << width - 1) - 1
    if width == 64:
        return np.float64(value).view(np.int64)
    bits = np.int64(np.float32(value).view(np.uint32))
    if kind & BRAIN:
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if kind & TENSOR_FLOAT:
        return (bits + 0x1000) & 0xFFFFE000
    if width == 32:
        return bits
    exponent = max((bits >> 23 & 255) - 127, -14)
    magnitude = 0x7C00 if exponent > 15 else (exponent + 14 << 10) + int(np.rint(math.ldexp(abs(value), 10 - exponent)))
    return bits >> 16 & 0x8000 | magnitude
