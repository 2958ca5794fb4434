"""One warp's control flow."""

from .cluster import run_cluster
from .isa import (
    ARRIVED,
    EPOCH,
    FAULT_AT,
    FOR_CLUSTER,
    GUARD,
    LANE_PCS,
    MODE,
    OFFSET,
    OPCODE,
    POLLED,
    TARGETS,
    Op,
    Space,
    Stop,
)
from .lanes import run_lanes
from .memory import run_memory
from .values import compiled
from .warpwide import run_warpwide

LONGEST_RUN = 50_000_000  # instructions without a barrier or a poll


@compiled
def _move(state, lanes, pc):
    for lane in range(32):
        if lanes >> lane & 1:
            state[LANE_PCS + lane] = pc


@compiled
def _earliest(state, end):
    """The lowest program counter, the lanes that are at it, and the next lowest. Lanes at a barrier wait."""
    pc, lanes, following = end + 1, 0, end + 1
    for lane in range(32):
        at = end if state[ARRIVED] >> lane & 1 else state[LANE_PCS + lane]
        if at < pc:
            pc, lanes, following = at, 1 << lane, pc
        elif at == pc:
            lanes |= 1 << lane
        else:
            following = min(following, at)
    return pc, lanes, following


@compiled
def run_warp(code, registers, state, shared, cluster, spans, copies, scratch):
    """Run until a barrier, a jump back after a poll, an atomic that changes memory, the end or a fault.

    Diverged lanes run lowest address first.
    """
    end, polled = len(code) - 1, False
    pc, lanes, following = _earliest(state, end)
    for _ in range(LONGEST_RUN):
        if pc >= following:
            _move(state, lanes, pc)
            pc, lanes, following = _earliest(state, end)
        if pc == end and state[ARRIVED]:
            state[ARRIVED] = 0
            state[EPOCH] += 1
            return Stop.barrier.value
        if pc == end:
            return Stop.exit.value
        ins, active = code[pc], lanes
        op, guard = ins[OPCODE], ins[GUARD]
        state[FAULT_AT] = pc
        pc += 1
        if guard:
            for lane in range(32):
                active &= ~((registers[abs(guard), lane] & 1 ^ (guard > 0)) << lane)
        if not active or op == Op.nothing:
            continue
        if op >= Op.mapa:
            polled |= op == Op.mbarrier_wait
            stop = run_cluster(ins, registers, active, state, shared, cluster)
            if stop:
                return stop
        elif op >= Op.ld:
            polled |= (op == Op.ld and ins[MODE] == Space.polled) or (op == Op.atom and ins[TARGETS] > 0)
            state[POLLED] |= polled
            stop = run_memory(ins, registers, active, state, shared, spans, copies, scratch)
            if stop:
                _move(state, lanes, pc)
                return stop
        elif op >= Op.shfl:
            run_warpwide(ins, registers, active, scratch)
        elif op >= Op.mov:
            run_lanes(ins, registers, active)
        elif op == Op.trap:
            return Stop.trap.value
        elif op == Op.bar:
            _move(state, lanes, pc)
            state[FOR_CLUSTER] = ins[MODE]
            state[ARRIVED] |= active  # the others may still be on their way, at a higher address
            pc, lanes, following = _earliest(state, end)
        else:
            target = ins[OFFSET] if op == Op.bra else end
            _move(state, lanes, pc)
            _move(state, active, target)
            if polled and target < pc:
                return Stop.poll.value
            pc, lanes, following = _earliest(state, end)
    return Stop.runaway.value
