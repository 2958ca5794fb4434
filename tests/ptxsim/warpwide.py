"""Instructions that exchange values between a warp's lanes."""

from .isa import F32, MODE, OPCODE, OPERANDS, SOURCES, TARGETS, TYPE, WIDTH, Op, Shuffle, Vote
from .values import compiled, from_float, low_bits, to_float, to_integer


@compiled
def _mma(ins, registers, scratch):
    kind = ins[TYPE]
    width = kind & WIDTH
    packed = 32 // width
    depth = (ins[SOURCES] - 4) // 3  # registers of the right operand; the left has twice as many
    left = OPERANDS + 4
    right, addend = left + 2 * depth, left + 3 * depth
    for lane in range(32):
        row = lane // 4
        for r in range(depth):
            for part in range(packed):
                k = (4 * r + lane % 4) * packed + part
                scratch[row, k] = to_float(registers[ins[left + 2 * r], lane] >> part * width, kind)
                scratch[row + 8, k] = to_float(registers[ins[left + 2 * r + 1], lane] >> part * width, kind)
                scratch[row + 16, k] = to_float(registers[ins[right + r], lane] >> part * width, kind)
    for lane in range(32):
        for r in range(4):
            total = to_float(registers[ins[addend + r], lane], F32)
            for k in range(4 * depth * packed):
                total += scratch[lane // 4 + 8 * (r // 2), k] * scratch[16 + 2 * (lane % 4) + r % 2, k]
            registers[ins[OPERANDS + r], lane] = from_float(total, F32)


@compiled
def _shuffle(ins, registers, active, scratch):
    first, mode = OPERANDS + ins[TARGETS], ins[MODE]
    for lane in range(32):
        scratch[0, lane] = low_bits(registers[ins[first], lane], 32)
    for lane in range(32):
        if active >> lane & 1:
            offset, control = registers[ins[first + 1], lane] & 31, registers[ins[first + 2], lane]
            segment = control >> 8 & 31
            limit = lane & segment | control & 31 & ~segment
            if mode == Shuffle.idx:
                source = lane & segment | offset & ~segment
            else:
                source = (
                    lane ^ offset if mode == Shuffle.bfly else lane - offset if mode == Shuffle.up else lane + offset
                )
            valid = source >= limit if mode == Shuffle.up else source <= limit
            registers[ins[OPERANDS], lane] = int(scratch[0, source if valid else lane])
            if ins[TARGETS] == 2:
                registers[ins[OPERANDS + 1], lane] = valid


@compiled
def _combine(ins, registers, active):
    """vote and redux: one answer for all lanes."""
    mode, ballot, total, least, most = ins[MODE], 0, 0, 1 << 62, -1 << 62
    in_all, in_any, in_odd = -1, 0, 0
    for lane in range(32):
        if active >> lane & 1:
            value = to_integer(registers[ins[OPERANDS + 1], lane], ins[TYPE])
            ballot, total, least, most = (
                ballot | (value & 1) << lane,
                total + value,
                min(least, value),
                max(most, value),
            )
            in_all, in_any, in_odd = in_all & value, in_any | value, in_odd ^ value
    if ins[OPCODE] == Op.vote:
        answer = ballot if mode == Vote.ballot else int(ballot == active if mode == Vote.all else ballot != 0)
    elif mode == Op.bitand or mode == Op.bitor or mode == Op.bitxor:
        answer = in_all if mode == Op.bitand else in_any if mode == Op.bitor else in_odd
    else:
        answer = total if mode == Op.add else least if mode == Op.min else most
    for lane in range(32):
        if active >> lane & 1:
            registers[ins[OPERANDS], lane] = low_bits(answer, 32)


@compiled
def _transpose(ins, registers, scratch):
    """movmatrix: each four lanes hold one row of an 8 x 8 matrix, two elements a lane."""
    for lane in range(32):
        for half in range(2):
            scratch[lane // 4, 2 * (lane % 4) + half] = low_bits(registers[ins[OPERANDS + 1], lane] >> 16 * half, 16)
    for lane in range(32):
        row, column = 2 * (lane % 4), lane // 4
        registers[ins[OPERANDS], lane] = int(scratch[row, column]) | int(scratch[row + 1, column]) << 16


@compiled
def run_warpwide(ins, registers, active, scratch):
    if ins[OPCODE] == Op.mma:
        _mma(ins, registers, scratch)
    elif ins[OPCODE] == Op.shfl:
        _shuffle(ins, registers, active, scratch)
    elif ins[OPCODE] == Op.movmatrix:
        _transpose(ins, registers, scratch)
    else:
        _combine(ins, registers, active)
