"""Microseconds for a launch of a time loop, of any family."""

from functools import cache
from typing import Any, NamedTuple

from lstm_triton.kernels.plan import Resident, Streamed, cdiv, relay_of
from lstm_triton.kernels.plan.wavefront import RELAY_ROWS
from lstm_triton.kernels.resident.wavefront.roles import Wave

from ..loop_model import CYCLES_PER_MICROSECOND, MESSAGE_LATENCY, Estimate, estimate, replay
from ..sass import disassemble, relay_loop
from . import products, rates, streamed, traffic
from .dot_loops import dot_loops, replay_straight
from .work import Launch, Work

_estimate_once = cache(estimate)


@cache
def _estimate_relay(kernel: Any) -> Estimate:
    return replay(relay_loop(disassemble(kernel.asm["cubin"])), kernel.metadata.num_warps)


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
    relay = {"the relay": _estimate_relay(launch.kernel)} if plan.layers > 1 else {}
    return Turns(loop.cycles, rounds * tiling.tiles, {"the time loop": loop} | relay)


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


def _wavefront_cycles(launch: Launch, work: Work, layers: int, step: float) -> float:
    """The slower of the time loops and the relays sets the pace, and each layer starts later than the one before."""
    plan, turn = work.plan, _estimate_relay(launch.kernel).cycles
    assert isinstance(plan.tiling, Resident)
    groups = plan.relay_rows * plan.grid[0] // relay_of(work.signature, plan.tiling, is_backward(launch)).blocks
    # A tile's rows are written, go to the relay and on from it, and are loaded a step before their use.
    lag = cdiv(RELAY_ROWS, work.batch) * step + MESSAGE_LATENCY + turn + MESSAGE_LATENCY + step
    return max(work.steps * step, cdiv(work.rows, RELAY_ROWS * groups) * turn) + (layers - 1) * lag


def microseconds(launch: Launch, work: Work) -> float:
    turns, tiling = turns_of(launch, work), work.plan.tiling
    layers = Wave(*launch.arguments["wave"]).layers if work.plan.layers > 1 else 1
    step, copying = turns.in_step * turns.cycles, 0.0
    if isinstance(tiling, Streamed):
        copying = streamed.copying_microseconds(work, is_backward(launch))
    else:
        step *= rates.ONE_BLOCK_FACTOR if tiling.blocks == 1 else rates.SEVERAL_BLOCKS_FACTOR
    cycles = _wavefront_cycles(launch, work, layers, step) if layers > 1 else work.steps * step
    return rates.LOOP_LAUNCH + max(copying + cycles / CYCLES_PER_MICROSECOND, layers * waiting_for_hbm(launch, work))
