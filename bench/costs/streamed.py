"""Cycles for a step of a streamed kernel: its grid barriers, its dot loops, and all the code between them."""

from lstm_triton.kernels.plan import Streamed, cdiv

from ..loop_model import CYCLES_PER_MICROSECOND, L2_LATENCY, Estimate
from ..sass import disassemble, loops
from . import rates
from .dot_loops import dot_loops, replay_straight
from .work import Launch, Work


def _products(work: Work, backward: bool) -> list[tuple[int, int]]:
    """For each, in the kernel's order: the tiles of the busiest block, and the turns of a tile."""
    s, tiling = work.signature, work.plan.tiling
    assert isinstance(tiling, Streamed)
    if backward:
        shapes = [(s.width, stage.gates * s.hidden) for stage in s.cell.stages] + [(s.hidden, s.width)] * s.projected
    else:
        shapes = [(s.hidden, s.width)] * len(s.cell.stages) + [(s.width, s.hidden)] * s.projected
    down, blocks = cdiv(work.batch, tiling.samples), work.plan.grid[0]
    return [(cdiv(down * cdiv(width, tiling.units), blocks), cdiv(depth, tiling.depth)) for width, depth in shapes]


def step_cycles(launch: Launch, work: Work, backward: bool) -> tuple[float, dict[str, Estimate]]:
    """Also returns the model's traces, by title."""
    kernel, products = launch.kernel, _products(work, backward)
    # The time loop is the longest that announces its block to the others.
    waiting = [each for each in loops(disassemble(kernel.asm["cubin"])) if any("RED" in one.name for one in each)]
    step = max(waiting, key=len)
    found = dot_loops(kernel, step[:-1])
    inside = {each.address for loop in found for each in loop.code}
    rest = replay_straight(tuple(each for each in step if each.address not in inside), kernel.metadata.num_warps)
    turns = [each.cycles(kernel.metadata.num_stages) for each in found]
    if len(turns) != len(products):  # the compiler has unrolled one, so which is which is not known
        turns = [max(turns, default=0)] * len(products)
    cycles = len(products) * rates.GRID_BARRIER * CYCLES_PER_MICROSECOND
    cycles += sum(tiles * (L2_LATENCY + count * turn) for (tiles, count), turn in zip(products, turns, strict=True))
    cycles += rest.cycles * max(tiles for tiles, _ in products)
    parts = {f"dot loop {index}, {each.bytes} bytes a turn": replay_straight(*each) for index, each in enumerate(found)}
    return cycles, parts | {"the rest of a step": rest}
