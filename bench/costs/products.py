"""Microseconds for the products outside the time loop: cuBLAS's at its rates, and ours from their own loops."""

from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

from lstm_triton.call import Signature
from lstm_triton.kernels.plan import cdiv
from lstm_triton.kernels.products import small

from ..loop_model import CYCLES_PER_MICROSECOND, L2_BYTES_PER_CYCLE, L2_LATENCY
from ..sass import resources
from . import rates
from .dot_loops import dot_loops
from .work import Launch, Matmul, Work

MOST_BLOCKS_REPLAYED = 4  # on an SM: more hide nothing further, and take long to replay


class Job(NamedTuple):
    tiles: int
    turns: int  # of each tile's dot loop


def on_cublas(m: Matmul) -> float:
    rate = rates.HALF_RATE if m.itemsize == 2 else rates.EXACT_RATE if m.exact else rates.TF32_RATE
    moved = (m.height * m.depth + m.depth * m.width + m.height * m.width) * m.itemsize
    arithmetic = 2 * m.height * m.depth * m.width / rate
    return rates.PRODUCT_LAUNCH + max(arithmetic, moved / rates.HBM_BYTES_PER_MICROSECOND)


def _blocks_on_sm(kernel: Any, tiles: int) -> int:
    used = resources(kernel)
    by_registers = rates.REGISTERS_OF_SM // (32 * kernel.metadata.num_warps * used.registers)
    by_shared = rates.SHARED_BYTES_OF_SM // max(used.shared_bytes, 1)
    return min(by_registers, by_shared, cdiv(tiles, rates.SMS), MOST_BLOCKS_REPLAYED)


def of_tiles(kernel: Any, jobs: Sequence[Job], tile_bytes: int) -> float:
    """The longest tile alone, or the busiest SM's share of all tiles, whichever takes longer. Without the launch."""
    loops, stages = dot_loops(kernel), kernel.metadata.num_stages
    tiles, longest = sum(job.tiles for job in jobs), max(job.turns for job in jobs)
    blocks, ends = _blocks_on_sm(kernel, tiles), L2_LATENCY + tile_bytes / L2_BYTES_PER_CYCLE
    alone = longest * max(each.cycles(stages) for each in loops) + ends
    mean_turns = sum(job.tiles * job.turns for job in jobs) / tiles
    among_others = (mean_turns * mean(each.cycles(stages, blocks) for each in loops) + ends) / blocks
    return max(alone, cdiv(tiles, rates.SMS) * among_others) / CYCLES_PER_MICROSECOND


def _job(height: int, depth: int, width: int, count: int) -> Job:
    return Job(
        count * cdiv(height, small.ROWS.value) * cdiv(width, small.COLUMNS.value), cdiv(depth, small.PIECE.value)
    )


def _jobs(launch: Launch, s: Signature) -> list[Job]:
    rows, features, gates = launch.arguments["rows"], launch.arguments["features"], s.cell.gates * s.hidden
    if launch.kernel.name == "project_input":
        return [_job(rows, features, gates, s.directions)]
    of_weights = [(gates, features), (gates, s.width)] + [(s.width, s.hidden)] * s.projected
    of_input = [_job(rows, s.directions * gates, features, 1)] if launch.arguments["dx"] else []
    return of_input + [_job(height, rows, width, s.directions) for height, width in of_weights]


def of_launch(launch: Launch, signature: Signature) -> float:
    """One of `small.py`'s. With no rows it only clears scratch memory and sums the biases' gradients."""
    microseconds = (
        rates.PRODUCT_LAUNCH + 4 * small.Clearing(*launch.arguments["clearing"]).words / rates.HBM_BYTES_PER_MICROSECOND
    )
    if not launch.arguments["rows"]:
        return microseconds
    tile_bytes = small.ROWS.value * small.COLUMNS.value * signature.dtype.itemsize
    return microseconds + of_tiles(launch.kernel, _jobs(launch, signature), tile_bytes)


def is_product(launch: Launch) -> bool:
    return launch.kernel.name in ("project_input", "parameter_gradients")


def total(work: Work) -> float:
    ours = sum(of_launch(each, work.signature) for each in work.launches if is_product(each))
    return ours + sum(map(on_cublas, work.matmuls)) + rates.PRODUCT_LAUNCH * work.other_launches
