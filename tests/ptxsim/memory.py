"""Instructions that touch global or shared memory. Each returns 0, or the Stop that ends the warp's run."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .isa import (
    COPIES,
    EPOCH,
    F32,
    FLOAT,
    GROUP,
    MODE,
    OFFSET,
    OPCODE,
    OPERANDS,
    SIGNED,
    SOURCES,
    STORED,
    TARGETS,
    TYPE,
    WARP,
    WIDTH,
    Atomic,
    Op,
    Space,
    Stop,
)  # fmt: skip
from .values import compiled, from_float, low_bits, to_float, to_integer

# Columns of shared memory, which has a row for each byte. WRITER and READER are stamps of an epoch and a warp.
BYTE, WRITER, READER = range(3)
SEVERAL = 63  # in place of the warp, in a stamp


@intrinsic
def _host_byte(context, address):
    def emit(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return types.CPointer(types.uint8)(types.int64), emit


@compiled
def _check_global(spans, address, size):
    if address % size:
        return Stop.misaligned.value
    for k in range(len(spans)):
        if spans[k, 0] <= address and address + size <= spans[k, 1]:
            return 0
    return Stop.out_of_bounds.value


@compiled
def _check_shared(shared, address, size):
    if address % size:
        return Stop.misaligned.value
    return Stop.out_of_bounds.value if address + size > len(shared) else 0


@compiled
def _by_another(stamp, mine):
    """Whether another warp made this stamp since the last barrier."""
    return stamp != mine and stamp >> 6 == mine >> 6


@compiled
def _read_shared(shared, address, size, mine):
    value, raced = 0, False
    for k in range(size):
        raced |= _by_another(shared[address + k, WRITER], mine)
        shared[address + k, READER] = mine | SEVERAL if _by_another(shared[address + k, READER], mine) else mine
        value |= shared[address + k, BYTE] << 8 * k
    return value, raced


@compiled
def _write_shared(shared, address, size, value, mine):
    """Rewriting the value that is there is no race: warps that hold copies of a tensor all store it."""
    raced = False
    for k in range(size):
        at, byte = address + k, value >> 8 * k & 255
        if shared[at, BYTE] != byte:
            raced |= _by_another(shared[at, WRITER], mine) or _by_another(shared[at, READER], mine)
            shared[at, BYTE], shared[at, WRITER] = byte, mine
    return raced


@compiled
def _read_global(address, size):
    value = 0
    for k in range(size):
        value |= int(_host_byte(address)[k]) << 8 * k
    return value


@compiled
def _write_global(address, size, value):
    for k in range(size):
        _host_byte(address)[k] = value >> 8 * k & 255


@compiled
def _load_or_store(ins, registers, active, shared, spans, mine):
    loads, size, in_shared = ins[OPCODE] == Op.ld, (ins[TYPE] & WIDTH) // 8, ins[MODE] == Space.shared
    count = ins[TARGETS] if loads else ins[SOURCES] - 1
    for lane in range(32):
        if not active >> lane & 1:
            continue
        address = registers[ins[OPERANDS + ins[TARGETS]], lane] + ins[OFFSET]
        address = low_bits(address, 32) if in_shared else address
        fault = (
            _check_shared(shared, address, size * count) if in_shared else _check_global(spans, address, size * count)
        )
        if fault:
            return fault
        for k in range(count):
            at, raced = address + k * size, False
            if loads:
                value, raced = _read_shared(shared, at, size, mine) if in_shared else (_read_global(at, size), False)
                registers[ins[OPERANDS + k], lane] = to_integer(value, ins[TYPE] & (SIGNED | WIDTH))
            elif in_shared:
                raced = _write_shared(shared, at, size, registers[ins[OPERANDS + 1 + k], lane], mine)
            else:
                _write_global(at, size, registers[ins[OPERANDS + 1 + k], lane])
            if raced:
                return Stop.race.value
    return 0


@compiled
def _updated(mode, kind, old, operand, replacement):
    if kind & FLOAT:
        return from_float(to_float(old, kind) + to_float(operand, kind), kind)
    a, b = to_integer(old, kind), to_integer(operand, kind)
    if mode == Atomic.add:
        return a + b
    if mode == Atomic.min or mode == Atomic.max:
        flip = 0 if kind & SIGNED else -1 << 63
        return a if (a ^ flip < b ^ flip) == (mode == Atomic.min) else b
    if mode == Atomic.and_ or mode == Atomic.or_ or mode == Atomic.xor:
        return a & b if mode == Atomic.and_ else a | b if mode == Atomic.or_ else a ^ b
    if mode == Atomic.inc:
        return 0 if a >= b else a + 1
    if mode == Atomic.cas:
        return replacement if a == b else a
    return b


@compiled
def _atomic(ins, registers, active, spans):
    """atom, and red, which has no target. One that changes nothing is no progress: it may be spinning on a lock."""
    kind, first, changed = ins[TYPE], OPERANDS + ins[TARGETS], False
    size, count = (kind & WIDTH) // 8, 1 if ins[MODE] == Atomic.cas else ins[SOURCES] - 1
    for lane in range(32):
        if not active >> lane & 1:
            continue
        address = registers[ins[first], lane] + ins[OFFSET]
        fault = _check_global(spans, address, size * count)
        if fault:
            return fault
        for k in range(count):
            old = _read_global(address + k * size, size)
            new = _updated(ins[MODE], kind, old, registers[ins[first + 1 + k], lane], registers[ins[first + 2], lane])
            _write_global(address + k * size, size, new)
            changed |= low_bits(new, 8 * size) != old
            if ins[TARGETS]:
                registers[ins[OPERANDS + k], lane] = old
    return Stop.signal.value if changed else 0


@compiled
def _matrices(ins, registers, shared, mine, scratch):
    loads = ins[OPCODE] == Op.ldmatrix
    count = ins[TARGETS] if loads else ins[SOURCES] - 1
    for k in range(8 * count):
        address = low_bits(registers[ins[OPERANDS + ins[TARGETS]], k] + ins[OFFSET], 32)
        fault = _check_shared(shared, address, 16)
        if fault:
            return fault
        scratch[0, k] = address
    for matrix in range(count):
        slot = ins[OPERANDS + matrix + (0 if loads else 1)]
        for lane in range(32):
            word = 0
            for half in range(2):
                row, column = lane // 4, 2 * (lane % 4) + half
                at = int(scratch[0, 8 * matrix + row]) + 2 * column
                if ins[MODE]:  # transposed
                    at = int(scratch[0, 8 * matrix + column]) + 2 * row
                if loads:
                    value, raced = _read_shared(shared, at, 2, mine)
                    word |= value << 16 * half
                else:
                    raced = _write_shared(shared, at, 2, registers[slot, lane] >> 16 * half, mine)
                if raced:
                    return Stop.race.value
            if loads:
                registers[slot, lane] = word
    return 0


@compiled
def _described(shared, descriptor, line, k, kind, mine):
    """A value of a wgmma's operand, which is contiguous along the depth and swizzled by 128 bytes."""
    at = ((descriptor & 0x3FFF) << 4) + line // 8 * ((descriptor >> 32 & 0x3FFF) << 4) + line % 8 * 128 + 4 * k
    bits, raced = _read_shared(shared, at ^ (at >> 7 & 7) << 4, 4, mine)
    return to_float(bits, kind), raced or descriptor >> 62 != 1


@compiled
def _wgmma(ins, registers, warp, shared, mine, scratch):
    """The warp's 16 rows of the 64, at a depth of 8."""
    first, kind = OPERANDS + ins[TARGETS], ins[TYPE]
    left, right, adds = registers[ins[first], 0], registers[ins[first + 1], 0], registers[ins[first + 2], 0] & 1
    for group in range(ins[TARGETS] // 4):
        for line in range(0 if group == 0 else 16, 24):
            descriptor, own = (left, warp % 4 * 16 + line) if line < 16 else (right, 8 * group + line - 16)
            for k in range(8):
                scratch[line, k], raced = _described(shared, descriptor, own, k, kind, mine)
                if raced:
                    return Stop.race.value
        for lane in range(32):
            for r in range(4):
                slot = ins[OPERANDS + 4 * group + r]
                total = to_float(registers[slot, lane], F32) if adds else 0.0
                for k in range(8):
                    total += scratch[lane // 4 + 8 * (r // 2), k] * scratch[16 + 2 * (lane % 4) + r % 2, k]
                registers[slot, lane] = from_float(total, F32)
    return 0


@compiled
def _start_copies(ins, registers, active, state, shared, spans, copies):
    for lane in range(32):
        if active >> lane & 1:
            source = registers[ins[OPERANDS], lane] + ins[OFFSET]
            target = low_bits(registers[ins[OPERANDS + 1], lane] + registers[ins[OPERANDS + 2], lane], 32)
            size, filled = ins[MODE], low_bits(registers[ins[OPERANDS + 3], lane], 32)
            fault = _check_shared(shared, target, size) or (_check_global(spans, source, size) if filled else 0)
            if fault:
                return fault
            if state[COPIES] == len(copies):
                return Stop.runaway.value
            for column, value in enumerate((state[GROUP], source, target, size, filled)):
                copies[state[COPIES], column] = value
            state[COPIES] += 1
    return 0


@compiled
def _land_copies(ins, state, shared, copies, mine):
    """cp.async data lands only when its group is waited for, so a missing wait shows."""
    kept = 0
    for k in range(state[COPIES]):
        if copies[k, 0] < state[GROUP] - ins[MODE]:
            for byte in range(copies[k, 3]):
                value = _read_global(copies[k, 1] + byte, 1) if byte < copies[k, 4] else 0
                if _write_shared(shared, copies[k, 2] + byte, 1, value, mine):
                    return Stop.race.value
        else:
            for column in range(5):
                copies[kept, column] = copies[k, column]
            kept += 1
    state[COPIES] = kept
    return 0


@compiled
def run_memory(ins, registers, active, state, shared, spans, copies, scratch):
    op, mine = ins[OPCODE], state[EPOCH] << 6 | state[WARP]
    if op == Op.ld or op == Op.st:
        state[STORED] |= op == Op.st and ins[MODE] != Space.shared
        return _load_or_store(ins, registers, active, shared, spans, mine)
    if op == Op.atom:
        return _atomic(ins, registers, active, spans)
    if op == Op.ldmatrix or op == Op.stmatrix:
        return _matrices(ins, registers, shared, mine, scratch)
    if op == Op.wgmma:
        return _wgmma(ins, registers, state[WARP], shared, mine, scratch)
    if op == Op.cp_async:
        return _start_copies(ins, registers, active, state, shared, spans, copies)
    if op == Op.cp_wait:
        return _land_copies(ins, state, shared, copies, mine)
    state[GROUP] += 1
    return 0
