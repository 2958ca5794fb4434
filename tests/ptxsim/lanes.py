"""Instructions that each lane runs on its own registers."""

import math

import numpy as np

from .isa import (
    FINITE,
    FLOAT,
    FLUSH,
    MODE,
    OFFSET,
    OPCODE,
    OPERANDS,
    PAIR,
    SIGNED,
    SOURCE_TYPE,
    SOURCES,
    TARGETS,
    TENSOR_FLOAT,
    TYPE,
    UNORDERED,
    WIDTH,
    Op,
    Rounding,
    Test,
)  # fmt: skip
from .values import compiled, from_float, low_bits, to_float, to_integer


@compiled
def _bitwise(op, kind, a, b, c, d):
    width = kind & WIDTH
    if op == Op.mov:
        return a
    if op == Op.selp:
        return a if c & 1 else b
    if op == Op.bitand:
        return a & b
    if op == Op.bitor:
        return a | b
    if op == Op.bitxor:
        return a ^ b
    if op == Op.bitnot:
        return ~a
    if op == Op.shl:
        return a << b if b < width else 0
    if op == Op.shr:
        if kind & SIGNED:
            return to_integer(a, kind) >> min(b, 63)
        return low_bits(a >> b, width - b) if b < width else 0
    if op == Op.shf_l or op == Op.shf_r:
        return (low_bits(a, 32) | b << 32) >> (32 - (c & 31) if op == Op.shf_l else c & 31)
    if op == Op.bfe:
        return to_integer(a >> b, kind & SIGNED | min(c, width - b)) if c else 0
    if op == Op.bfi:
        return b & ~(low_bits(-1, d) << c) | low_bits(a, d) << c
    result = 0
    if op == Op.lop3:
        for k in range(8):
            result |= (a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) & -(d >> k & 1)
    elif op == Op.prmt:
        for k in range(4):
            byte = (low_bits(a, 32) | b << 32) >> 8 * (c >> 4 * k & 7) & 255
            result |= ((byte >> 7) * 255 if c >> 4 * k & 8 else byte) << 8 * k
    else:
        for k in range(width):
            result += a >> k & 1
    return result


@compiled
def _high_half(kind, a, b):
    if kind & WIDTH < 64:
        return a * b >> (kind & WIDTH)
    a0, a1, b0, b1 = low_bits(a, 32), a >> 32, low_bits(b, 32), b >> 32
    middle = a1 * b0 + low_bits(a0 * b0 >> 32, 32)
    signed = a1 * b1 + (middle >> 32) + (a0 * b1 + low_bits(middle, 32) >> 32)
    return signed if kind & SIGNED else signed + (a >> 63 & b) + (b >> 63 & a)


@compiled
def _integer(op, kind, a, b, c):
    if op == Op.add:
        return a + b
    if op == Op.sub:
        return a - b
    if op == Op.mul:
        return a * b
    if op == Op.mad or op == Op.mad_wide:
        return a * b + c
    if op == Op.mad_hi:
        return _high_half(kind, a, b) + c
    if op == Op.div or op == Op.rem:
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return quotient if op == Op.div else a - quotient * b
    if op == Op.min or op == Op.max:
        return min(a, b) if op == Op.min else max(a, b)
    return -a if op == Op.neg else abs(a)


@compiled
def _real(op, a, b, c):
    if op == Op.add:
        return a + b
    if op == Op.sub:
        return a - b
    if op == Op.mul:
        return a * b
    if op == Op.mad:
        return a * b + c
    if op == Op.div or op == Op.rcp:
        return a / b if op == Op.div else 1 / a
    if op == Op.neg or op == Op.abs:
        return -a if op == Op.neg else abs(a)
    if op == Op.min or op == Op.max:
        return np.fmin(a, b) if op == Op.min else np.fmax(a, b)
    if op == Op.min_nan or op == Op.max_nan:
        return np.minimum(a, b) if op == Op.min_nan else np.maximum(a, b)
    if op == Op.copysign:
        return math.copysign(b, a)
    if op == Op.ex2 or op == Op.lg2:
        return np.exp2(a) if op == Op.ex2 else np.log2(a)
    if op == Op.tanh:
        # tanh.approx is specified to a relative error of 2^-11: give it that much
        return to_float(from_float(np.tanh(a), FLOAT | TENSOR_FLOAT | 32), FLOAT | 32)
    return np.sqrt(a) if op == Op.sqrt else 1 / np.sqrt(a)


@compiled
def _compare(mode, a, b):
    test = mode & ~UNORDERED
    if a != a or b != b:
        return mode >= UNORDERED or test == Test.nan
    if test == Test.eq or test == Test.ne:
        return (a == b) == (test == Test.eq)
    if test == Test.lt or test == Test.ge:
        return (a < b) == (test == Test.lt)
    if test == Test.gt or test == Test.le:
        return (a > b) == (test == Test.gt)
    return test == Test.num


@compiled
def _setp(mode, kind, a, b):
    if kind & FLOAT:
        return _compare(mode, to_float(a, kind), to_float(b, kind))
    flip = 0 if kind & SIGNED else -1 << 63
    return _compare(mode, to_integer(a, kind) ^ flip, to_integer(b, kind) ^ flip)


@compiled
def _join(join, holds, predicate):
    if not join:
        return int(holds)
    return _bitwise(abs(join), 1, int(holds), predicate ^ int(join < 0), 0, 0) & 1


@compiled
def _keep_finite(bits, kind):
    """An infinity becomes the largest number of its sign, whose code is the one before."""
    if not math.isinf(to_float(bits, kind)):
        return bits
    return bits - (0x2000 if kind & TENSOR_FLOAT else 1)


@compiled
def _convert(mode, kind, source, bits):
    if not source & FLOAT:
        whole = to_integer(bits, source)
        return from_float(float(whole), kind) if kind & FLOAT else low_bits(whole, kind & WIDTH)
    value = to_float(bits, source)
    if mode == Rounding.sat:
        value = np.fmin(np.fmax(value, 0.0), 1.0)
    elif mode == Rounding.rni or mode == Rounding.rzi:
        value = np.rint(value) if mode == Rounding.rni else np.trunc(value)
    elif mode == Rounding.rmi or mode == Rounding.rpi:
        value = np.floor(value) if mode == Rounding.rmi else np.ceil(value)
    if kind & TENSOR_FLOAT and mode == Rounding.rn and value == value:  # ties go to even, and with .rna away from zero
        return (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
    if kind & FLOAT:
        return from_float(value, kind)
    top = 2.0 ** ((kind & WIDTH) - (1 if kind & SIGNED else 0))
    return low_bits(
        int(min(max(value, -top if kind & SIGNED else 0.0), top - 1)) if value == value else 0, kind & WIDTH
    )


@compiled
def run_lanes(ins, registers, active):
    op, kind, source, mode = ins[OPCODE], ins[TYPE], ins[SOURCE_TYPE], ins[MODE]
    width, first = kind & WIDTH, OPERANDS + ins[TARGETS]
    halves, target = 2 if kind & PAIR else 1, ins[OPERANDS]
    for lane in range(32):
        if not active >> lane & 1:
            continue
        a, b, c = registers[ins[first], lane], registers[ins[first + 1], lane], registers[ins[first + 2], lane]
        result = 0
        if op == Op.parameter:
            result = registers[a, lane]
        elif op == Op.pack:
            part = width // ins[SOURCES]
            for k in range(ins[SOURCES]):
                result |= low_bits(registers[ins[first + k], lane], part) << k * part
        elif op == Op.unpack:
            part = width // ins[TARGETS]
            for k in range(ins[TARGETS]):
                registers[ins[OPERANDS + k], lane] = low_bits(a >> k * part, part)
            continue
        elif op <= Op.popc:
            result = low_bits(_bitwise(op, kind, a, b, c, registers[ins[first + 3], lane]), width)
        elif op == Op.setp:
            for k in range(ins[TARGETS]):  # a second target takes a pair's upper half, or else the opposite answer
                shift = k * width if kind & PAIR else 0
                holds = _setp(mode, kind, a >> shift, b >> shift) != (k > 0 and not kind & PAIR)
                registers[ins[OPERANDS + k], lane] = _join(ins[OFFSET], holds, c)
            continue
        elif op == Op.set:
            part = 16 if source & PAIR else width
            for k in range(2 if source & PAIR else 1):
                if _join(ins[OFFSET], _setp(mode, source, a >> k * part, b >> k * part), c):
                    result |= (from_float(1.0, kind) if kind & FLOAT else low_bits(-1, part)) << k * part
        elif op == Op.cvt:
            for k in range(halves):
                half = _convert(mode, kind, source, b if k else a)
                result = result << k * width | (_keep_finite(half, kind) if ins[OFFSET] == FINITE else half)
        elif kind & FLOAT:
            for k in range(halves):
                # Blackwell mixes widths: 16-bit operands, and a last one of the result's type
                x, z = to_float(a >> k * width, source), to_float(c >> k * width, kind)
                value = _real(op, x, to_float(b >> k * width, source if op == Op.mad else kind), z)
                if mode == FLUSH and abs(value) < 2.0**-126:
                    value *= 0.0
                result |= from_float(value, kind) << k * width
        else:
            result = _integer(op, kind, to_integer(a, kind), to_integer(b, kind), c)
            result = max(result, 0) if mode == FLUSH else result
            result = low_bits(result, 2 * width if op == Op.mad_wide else width)
        registers[target, lane] = result
