"""An estimate of the cycles that one turn of a kernel's time loop takes on an H100. Needs no GPU.

ptxas writes each instruction's stall count and scoreboard waits into the binary. The model replays them for one block
on one SM: four schedulers with their pipes, one memory pipe, block barriers, and the wait for other blocks' messages.

It is too hopeful (docs/benchmarks.md says by how much). Use it to rank two versions of a loop and to see where a turn
waits. It knows nothing of wgmma, bank conflicts, misses in any cache, or contention between SMs beyond one
bandwidth. Every predicated instruction runs, and the only branches taken are those that skip a spin's retries.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from .sass import SCOREBOARDS, Instruction, disassemble, time_loop

# Published for Hopper: arXiv 2402.13499 and 2501.12084, and RRZE-HPC/gpu-benches. Latencies are in cycles.
CYCLES_PER_MICROSECOND = 1755
SCHEDULERS = 4
L2_LATENCY, SHARED_LATENCY, MESSAGE_LATENCY = 280, 29, 1100
SHARED_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE = 128, 37  # for one SM, with all of them busy
PIPE_INTERVALS = {"tensor": 6, "mufu": 8, "alu": 2}
# Measured on an H200, with every SM of 96 sending to every block of its cluster.
CLUSTER_LATENCY, CLUSTER_BYTES_PER_CYCLE = 230, 16
# Guesses.
MUFU_LATENCY, BARRIER_LATENCY, OTHER_LATENCY, OPERAND_READ, MEMORY_PIPE_INTERVAL = 20, 20, 24, 10, 2

WARM_UP_TURNS = MEASURED_TURNS = 12

_ALU = ("LOP3", "IADD3", "PRMT", "ISETP", "FSETP", "SEL", "FSEL", "VIMNMX", "VIMNMX3", "FMNMX", "SHF", "LEA", "F2FP")
_PIPES = {"HMMA": "tensor", "MUFU": "mufu", **dict.fromkeys(_ALU, "alu")}
_MEMORY = ("LDS", "LDSM", "STS", "STSM", "SHFL", "LDG", "STG", "STAS", "CCTL")
_LANE_BYTES = {"128": 16, "64": 8, "U16": 2, "U8": 1}


class TraceLine(NamedTuple):
    instruction: Instruction
    waits: dict[str, float]  # warp 0's cycles a turn before this instruction, or at this barrier, by cause


@dataclass(frozen=True)
class Estimate:
    cycles: float  # of one turn, in the steady state
    lines: list[TraceLine]

    @property
    def microseconds(self) -> float:
        return self.cycles / CYCLES_PER_MICROSECOND

    @property
    def causes(self) -> dict[str, float]:
        """What warp 0 spends a turn on, largest first. It is less than `cycles` if stores to L2 cannot keep up."""
        totals: defaultdict[str, float] = defaultdict(float)
        for instruction, waits in self.lines:
            totals["tensor" if instruction.name == "HMMA" else "issue"] += max(instruction.stall, 1)
            for cause, cycles in waits.items():
                totals[cause] += cycles
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def trace(self, least_wait: float = 0) -> str:
        """Warp 0's mean turn: each instruction at which it waits at least `least_wait` cycles, and when it is done."""
        rows, clock = [f"{'cycle':>6} {'wait':>5}  {'for':<28} {'at':>5}  instruction"], 0.0
        for each, waits in self.lines:
            wait = sum(waits.values())
            clock += wait + max(each.stall, 1)
            if wait >= least_wait:
                causes = ", ".join(sorted(waits, key=lambda cause: -waits[cause]))
                text = f"{each.predicate} {each.text}".strip()
                rows.append(f"{clock:6.0f} {wait:5.0f}  {causes:<28} {each.address:5x}  {text}")
        return "\n".join(rows)

    def __str__(self) -> str:
        causes = ", ".join(f"{cause} {cycles:.0f}" for cause, cycles in self.causes.items() if cycles >= 0.5)
        return f"an estimated {self.cycles:.0f} cycles a turn: {causes}"


class _Step:
    """What the replay needs to know of an instruction, worked out once."""

    def __init__(self, instruction: Instruction, receives: bool) -> None:
        self.instruction, self.receives = instruction, receives
        self.stall, self.pipe = max(instruction.stall, 1), _PIPES.get(instruction.name)
        self.sends = instruction.name == "STAS" or (instruction.name == "STG" and "STRONG" in instruction.modifiers)
        self.is_barrier = instruction.name == "BAR"
        self.bytes = _warp_bytes(instruction) if instruction.name in _MEMORY else 0
        self.leaves_work = self.bytes > 0 or (instruction.result_board, instruction.operand_board) != (None, None)
        self.waits: defaultdict[str, float] = defaultdict(float)  # warp 0's, over the measured turns


def _warp_bytes(instruction: Instruction) -> int:
    modifiers = instruction.modifiers
    if instruction.name in ("LDSM", "STSM"):
        return 128 * (int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1)
    return 32 * next((size for name, size in _LANE_BYTES.items() if name in modifiers), 4)


def _steps(loop: Sequence[Instruction]) -> list[_Step]:
    """A branch over a spin is taken once the message has come, so the retries are left out."""
    jumps = [(each.address, each.branch_target) for each in loop[:-1] if each.branch_target is not None]
    spins = [address for address, target in jumps if target < address]
    skips = {address: target for address, target in jumps if any(address < spin < target for spin in spins)}
    kept = [each for each in loop if not any(address < each.address < target for address, target in skips.items())]
    # A wavefront's layer falls behind until its input is there when it looks, so that spin is no wait for a message.
    reloads = [each.address for each in loop if each.reloads_blank]
    polls = {address for address, target in skips.items() if not any(address < at < target for at in reloads)}
    return [_Step(each, receives=each.address in polls or "TRYWAIT" in each.modifiers) for each in kept]


@dataclass
class _Scheduler:
    free: float = 0
    pipes_free: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PIPE_INTERVALS, 0))
    warps: list["_Warp"] = field(default_factory=list)


@dataclass
class _Warp:
    number: int
    scheduler: _Scheduler
    position: int = 0
    turn: int = 0
    ready: float = 0  # when its last instruction's stall ends
    at_barrier: bool = False
    boards_free: list[float] = field(default_factory=lambda: [0] * SCOREBOARDS)


class _Replay:
    """One block on one SM. The warp that can issue soonest always goes next."""

    def __init__(self, steps: list[_Step], warps: int, tiles: int) -> None:
        self.steps, self.tiles = steps, tiles
        schedulers = [_Scheduler() for _ in range(SCHEDULERS)]
        self.warps = [_Warp(number, schedulers[number % SCHEDULERS]) for number in range(warps)]
        for warp in self.warps:
            warp.scheduler.warps.append(warp)
        self.memory_free = self.from_l2_free = self.to_l2_free = self.to_cluster_free = 0.0
        self.arrivals: dict[int, float] = {}  # of each turn's last message
        self.board_causes = [""] * SCOREBOARDS  # one list serves, since all warps run the same code
        self.turn_ends: list[float] = []  # warp 0's

    def run(self) -> None:
        offers = [self._offer(warp) for warp in self.warps]
        while len(self.turn_ends) < WARM_UP_TURNS + MEASURED_TURNS:
            now, cause, number = min(offers)
            for warp in self._issue(self.warps[number], now, cause):
                offers[warp.number] = self._offer(warp)

    def _offer(self, warp: _Warp) -> tuple[float, str, int]:
        """When the warp can issue its next instruction, what it waits for last, and its number."""
        if warp.at_barrier:
            return inf, "barrier", warp.number
        step, scheduler = self.steps[warp.position], warp.scheduler
        time, cause = warp.ready if warp.ready > scheduler.free else scheduler.free, "issue"
        for board in step.instruction.waits_for:
            if warp.boards_free[board] > time:
                time, cause = warp.boards_free[board], self.board_causes[board]
        if step.pipe and scheduler.pipes_free[step.pipe] > time:
            time, cause = scheduler.pipes_free[step.pipe], step.pipe
        # Every block is at the same point, so the time at which ours sent stands for theirs.
        if step.receives and (arrival := self.arrivals.get(warp.turn - self.tiles, -inf)) > time:
            time, cause = arrival, "message"
        return time, cause, warp.number

    def _issue(self, warp: _Warp, now: float, cause: str) -> list[_Warp]:
        """Returns the warps whose offers this may have changed."""
        step, scheduler = self.steps[warp.position], warp.scheduler
        if warp.number == 0 and warp.turn >= WARM_UP_TURNS and now > warp.ready:
            step.waits[cause] += now - warp.ready
        scheduler.free = now + 1
        if step.pipe:
            scheduler.pipes_free[step.pipe] = now + PIPE_INTERVALS[step.pipe]
        if step.leaves_work:
            self._start_work(warp, step, now)
        warp.ready, warp.at_barrier = now + step.stall, step.is_barrier
        warp.position += 1
        if warp.position == len(self.steps):
            warp.position, warp.turn = 0, warp.turn + 1
            if warp.number == 0:
                self.turn_ends.append(now)
        if step.is_barrier and all(each.at_barrier for each in self.warps):
            self._release(step, now)
        return self.warps if step.leaves_work or step.is_barrier else scheduler.warps

    def _start_work(self, warp: _Warp, step: _Step, now: float) -> None:
        """The part of an instruction that goes on after it has issued."""
        instruction = step.instruction
        if step.bytes:
            occupancy = max(MEMORY_PIPE_INTERVAL, step.bytes / SHARED_BYTES_PER_CYCLE)
            started = self.memory_free = max(now, self.memory_free) + occupancy
            done, cause = started + SHARED_LATENCY, "shared memory"
        else:
            started, cause = now, instruction.name.lower()
            done = now + (MUFU_LATENCY if instruction.name == "MUFU" else OTHER_LATENCY)
        if instruction.name == "LDG":
            self.from_l2_free = max(started, self.from_l2_free) + step.bytes / L2_BYTES_PER_CYCLE
            done, cause = self.from_l2_free + L2_LATENCY, "global load"
        elif instruction.name == "STG":
            self.to_l2_free = max(started, self.to_l2_free) + step.bytes / L2_BYTES_PER_CYCLE
            if step.sends:
                self.arrivals[warp.turn] = self.to_l2_free + MESSAGE_LATENCY
        elif instruction.name == "STAS":
            self.to_cluster_free = max(started, self.to_cluster_free) + step.bytes / CLUSTER_BYTES_PER_CYCLE
            self.arrivals[warp.turn] = self.to_cluster_free + CLUSTER_LATENCY
        self._occupy(warp, instruction.operand_board, started + OPERAND_READ, "operand read")
        self._occupy(warp, instruction.result_board, done, cause)

    def _occupy(self, warp: _Warp, board: int | None, until: float, cause: str) -> None:
        if board is not None and until > warp.boards_free[board]:
            warp.boards_free[board], self.board_causes[board] = until, cause

    def _release(self, barrier: _Step, now: float) -> None:
        release = max(now, self.memory_free) + BARRIER_LATENCY
        if self.warps[0].turn >= WARM_UP_TURNS:
            barrier.waits["barrier"] += release - self.warps[0].ready
        for warp in self.warps:
            warp.ready, warp.at_barrier = release, False


def replay(loop: Sequence[Instruction], warps: int, tiles: int = 1) -> Estimate:
    """`loop` ends with its branch back. `tiles` is the number of turns between sending a message and needing it."""
    if not loop or warps < 1 or tiles < 1:
        raise ValueError(f"cannot replay a loop of {len(loop)} instructions with {warps} warps and {tiles} tiles")
    steps = _steps(loop)
    if any(step.receives for step in steps) and not any(step.sends for step in steps):
        raise ValueError("the loop waits for a message, but has no STG.STRONG that would send one")
    block = _Replay(steps, warps, tiles)
    block.run()
    period = (block.turn_ends[-1] - block.turn_ends[WARM_UP_TURNS - 1]) / MEASURED_TURNS
    lines = [
        TraceLine(step.instruction, {cause: cycles / MEASURED_TURNS for cause, cycles in step.waits.items()})
        for step in steps
    ]
    # No warp waits for a plain store, but the link must still carry them all.
    return Estimate(max(period, block.to_l2_free / len(block.turn_ends)), lines)


def estimate(kernel: Any, tiles: int = 1) -> Estimate:
    """For the shortest loop with a matrix instruction in a compiled Triton kernel."""
    loop = time_loop(disassemble(kernel.asm["cubin"]))
    if not loop:
        raise ValueError(f"{kernel.name} has no loop with a matrix instruction")
    return replay(loop, kernel.metadata.num_warps, tiles)
