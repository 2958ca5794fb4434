"""Microseconds for the products outside the time loop: cuBLAS's at its rates, and ours from their own loops."""

from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

from lstm_triton.call import Signature
from lstm_triton.kernels.plan import PROJECTION_TILE, SmallTile, cdiv, gradient_tile
from lstm_triton.kernels.products import small

from ..loop_model import CYCLES_PER_MICROSECOND, L2_BYTES_PER_CYCLE, L2_LATENCY
from ..sass import resources
from . import rates
from .dot_loops import dot_loops
from .work import Launch, Matmul, Work

MOST_BLOCKS_REPLAYED = 4  # on an SM: more hide nothing further, and take long to replay
CYCLES_TO_ADD_SHARES = 0.35  # for each value of a tile whose warps split the depth, by a replay of that code


class Job(NamedTuple):
    tiles: int
    turns: int  # of each tile's dot loop


def on_cublas(m: Matmul) -> float:
    launch = rates.PRODUCT_LAUNCH
    rate = rates.HALF_RATE if m.itemsize == 2 else rates.EXACT_RATE if m.exact else rates.TF32_RATE
    if m.itemsize == 4 and not m.exact and not m.aligned:
        launch, rate = rates.UNALIGNED_LAUNCH, rates.UNALIGNED_RATE
    moved = (m.height * m.depth + m.depth * m.width + m.height * m.width) * m.itemsize
    arithmetic = 2 * m.height * m.depth * m.width / rate
    return launch + max(arithmetic, moved / rates.HBM_BYTES_PER_MICROSECOND)


def _blocks_on_sm(kernel: Any, tiles: int) -> int:
    used = resources(kernel)
    by_registers = rates.REGISTERS_OF_SM // (32 * kernel.metadata.num_warps * used.registers)
    by_shared = rates.SHARED_BYTES_OF_SM // max(used.shared_bytes, 1)
    return min(by_registers, by_shared, cdiv(tiles, rates.SMS), MOST_BLOCKS_REPLAYED)


def of_tiles(kernel: Any, jobs: Sequence[Job], tile_bytes: int, closing: float = 0) -> float:
    """The longest tile alone, or the busiest SM's share of all tiles, whichever takes longer. Without the launch.

    `closing` is any more cycles that a tile takes after its dot loop.
    """
    loops, stages = dot_loops(kernel), kernel.metadata.num_stages
    tiles, longest = sum(job.tiles for job in jobs), max(job.turns for job in jobs)
    blocks, ends = _blocks_on_sm(kernel, tiles), L2_LATENCY + tile_bytes / L2_BYTES_PER_CYCLE + closing
    alone = longest * max(each.cycles(stages) for each in loops) + ends
    mean_turns = sum(job.tiles * job.turns for job in jobs) / tiles
    among_others = (mean_turns * mean(each.cycles(stages, blocks) for each in loops) + ends) / blocks
    return max(alone, cdiv(tiles, rates.SMS) * among_others) / CYCLES_PER_MICROSECOND


def _jobs(launch: Launch, s: Signature, tile: SmallTile) -> list[Job]:
    def job(height: int, depth: int, width: int, count: int) -> Job:
        return Job(count * tile.within(height, width), cdiv(depth, tile.piece))

    rows, features, gates = launch.arguments["rows"], launch.arguments["features"], s.cell.gates * s.hidden
    if launch.kernel.name == "project_input":
        return [job(rows, features, gates, s.directions)]
    of_weights = [(gates, features), (gates, s.width)] + [(s.width, s.hidden)] * s.projected
    of_input = [job(rows, s.directions * gates, features, 1)] if launch.arguments["dx"] else []
    return of_input + [job(height, rows, width, s.directions) for height, width in of_weights]


def of_launch(launch: Launch, signature: Signature) -> float:
    """One of `small.py`'s. With no rows it only clears scratch memory and sums the biases' gradients."""
    microseconds = (
        rates.PRODUCT_LAUNCH + 4 * small.Clearing(*launch.arguments["clearing"]).words / rates.HBM_BYTES_PER_MICROSECOND
    )
    if not launch.arguments["rows"]:
        return microseconds
    tile = PROJECTION_TILE if launch.kernel.name == "project_input" else gradient_tile(signature)
    jobs, values = _jobs(launch, signature, tile), tile.rows * tile.columns
    adding_shares = (tile.splits > 1) * CYCLES_TO_ADD_SHARES * values
    return microseconds + of_tiles(launch.kernel, jobs, values * signature.dtype.itemsize, adding_shares)


def is_product(launch: Launch) -> bool:
    return launch.kernel.name in ("project_input", "parameter_gradients")


def total(work: Work) -> float:
    ours = sum(of_launch(each, work.signature) for each in work.launches if is_product(each))
    return ours + sum(map(on_cublas, work.matmuls)) + rates.PRODUCT_LAUNCH * work.other_launches
