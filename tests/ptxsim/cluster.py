"""Stores into another block's shared memory, and the mbarriers that count their bytes."""

from .isa import OFFSET, OPCODE, OPERANDS, SOURCES, STORED, TARGETS, Op, Stop
from .memory import BYTE, WRITER
from .values import compiled, low_bits

BLOCK_SHIFT = 24  # an address in the cluster has its block's number, plus one, above this bit
# An mbarrier's eight rows of shared memory hold these in place of their bytes. A block that ends loses them.
MARK, COUNT, PENDING, BYTES_DUE, PHASE = range(5)
INITIALISED = -1


@compiled
def _is_mbarrier(shared, at):
    return at % 8 == 0 and at + 8 <= len(shared) and shared[at + MARK, BYTE] == INITIALISED


@compiled
def _update(shared, at, arrivals, more_bytes):
    shared[at + PENDING, BYTE] -= arrivals
    shared[at + BYTES_DUE, BYTE] += more_bytes
    if shared[at + PENDING, BYTE] == 0 and shared[at + BYTES_DUE, BYTE] == 0:
        shared[at + PENDING, BYTE] = shared[at + COUNT, BYTE]
        shared[at + PHASE, BYTE] ^= 1


@compiled
def _store(ins, registers, lane, cluster):
    """It lands at once, so a store that comes too early spoils a result, as does a read that does not wait."""
    address, barrier = low_bits(registers[ins[OPERANDS], lane] + ins[OFFSET], 32), registers[ins[OPERANDS + 1], lane]
    block, at, size = (address >> BLOCK_SHIFT) - 1, low_bits(address, BLOCK_SHIFT), 4 * (ins[SOURCES] - 2)
    if not 0 <= block < len(cluster) or at + size > cluster.shape[1]:
        return Stop.out_of_bounds.value
    if at % size:
        return Stop.misaligned.value
    shared = cluster[block]
    if low_bits(barrier, 32) >> BLOCK_SHIFT != block + 1 or not _is_mbarrier(shared, low_bits(barrier, BLOCK_SHIFT)):
        return Stop.no_mbarrier.value
    for k in range(size):
        shared[at + k, BYTE] = registers[ins[OPERANDS + 2 + k // 4], lane] >> 8 * (k % 4) & 255
        shared[at + k, WRITER] = 0
    _update(shared, low_bits(barrier, BLOCK_SHIFT), 0, -size)
    return 0


@compiled
def run_cluster(ins, registers, active, state, shared, cluster):
    """Returns 0, or the Stop that ends the warp's run."""
    op, first = ins[OPCODE], OPERANDS + ins[TARGETS]
    for lane in range(32):
        if not active >> lane & 1:
            continue
        at = low_bits(registers[ins[first], lane] + ins[OFFSET], 32)
        value = low_bits(registers[ins[first + 1], lane], 32)
        if op == Op.mapa:
            registers[ins[OPERANDS], lane] = at | value + 1 << BLOCK_SHIFT
        elif op == Op.st_async:
            state[STORED] = 1
            fault = _store(ins, registers, lane, cluster)
            if fault:
                return fault
        elif op == Op.mbarrier_init:
            for row, field in enumerate((INITIALISED, value, value, 0, 0)):
                shared[at + row, BYTE] = field
        elif not _is_mbarrier(shared, at):
            return Stop.no_mbarrier.value
        elif op == Op.mbarrier_expect:
            _update(shared, at, 1, value)
        else:
            registers[ins[OPERANDS], lane] = shared[at + PHASE, BYTE] != value
    return 0
