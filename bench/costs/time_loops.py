"""Microseconds for a launch of a time loop, of any family."""

from functools import cache
from typing import NamedTuple

from lstm_triton.kernels.plan import Resident, Streamed, cdiv

from ..loop_model import CYCLES_PER_MICROSECOND, Estimate, estimate
from . import products, rates, streamed, traffic
from .dot_loops import dot_loops, replay_straight
from .work import Launch, Work

_estimate_once = cache(estimate)


class Turns(NamedTuple):
    cycles: float  # of one
    in_step: float
    parts: dict[str, Estimate]  # the model's traces, by title


def _resident_turns(launch: Launch, work: Work) -> Turns:
    """From a resident kernel's modelled cycles to a step. A turn is one tile at one time step."""
    plan, tiling = work.plan, work.plan.tiling
    assert isinstance(tiling, Resident)
    loop = _estimate_once(launch.kernel, tiling.tiles)
    rounds = cdiv(work.batch, plan.groups * tiling.samples * tiling.tiles) * work.signature.directions // plan.grid[1]
    return Turns(loop.cycles, rounds * tiling.tiles, {"the time loop": loop})


def _single_step(launch: Launch, work: Work) -> Turns:
    s, tiling = work.signature, work.plan.tiling
    assert isinstance(tiling, Streamed)
    pieces = cdiv(launch.arguments["features"], tiling.depth) + s.stateful * cdiv(s.width, tiling.depth)
    job, written = products.Job(launch.grid[0] * launch.grid[1], pieces), traffic.of_row(s, True).forward
    microseconds = products.of_tiles(launch.kernel, [job], tiling.samples * tiling.units * written // s.hidden)
    first = dot_loops(launch.kernel)[0]
    return Turns(microseconds * CYCLES_PER_MICROSECOND, 1, {"a piece": replay_straight(*first)})


def is_backward(launch: Launch) -> bool:
    return launch.kernel.name.endswith("backward")


def turns_of(launch: Launch, work: Work) -> Turns:
    if isinstance(work.plan.tiling, Resident):
        return _resident_turns(launch, work)
    if launch.kernel.name == "single_step":
        return _single_step(launch, work)
    cycles, parts = streamed.step_cycles(launch, work, is_backward(launch))
    return Turns(cycles, 1, parts)


def waiting_for_hbm(launch: Launch, work: Work) -> float:
    """The least that the loop's own bytes allow."""
    row = traffic.of_row(work.signature, work.plan.single_step)
    return work.rows * (row.backward if is_backward(launch) else row.forward) / rates.HBM_BYTES_PER_MICROSECOND


def microseconds(launch: Launch, work: Work) -> float:
    turns = turns_of(launch, work)
    stepping = work.steps * turns.in_step * turns.cycles / CYCLES_PER_MICROSECOND
    if isinstance(work.plan.tiling, Streamed):
        stepping += streamed.copying_microseconds(work, is_backward(launch))
    else:
        stepping *= rates.ONE_BLOCK_FACTOR if work.plan.tiling.blocks == 1 else rates.SEVERAL_BLOCKS_FACTOR
    return rates.LOOP_LAUNCH + max(stepping, waiting_for_hbm(launch, work))
