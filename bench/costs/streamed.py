"""Cycles for a step of a streamed kernel: its grid barriers, its dot loops, and all the code between them."""

from lstm_triton.kernels.plan import Product, Streamed, cdiv, product_tiles, step_products, tile_count

from ..loop_model import CYCLES_PER_MICROSECOND, L2_BYTES_PER_CYCLE, L2_LATENCY, Estimate
from ..sass import disassemble, loops
from . import rates
from .dot_loops import dot_loops, replay_straight
from .work import Launch, Work


def _products(work: Work, backward: bool) -> tuple[list[Product], Streamed]:
    tiling = work.plan.tiling
    assert isinstance(tiling, Streamed)
    return step_products(work.signature, tiling, backward), tiling


def _weight_count(work: Work, products: list[Product]) -> int:
    return work.signature.directions * sum(each.gates * each.width * each.depth for each in products)


def _copy_bytes(work: Work, products: list[Product]) -> int:
    return _weight_count(work, products) * products[0].parts * work.signature.dtype.itemsize * products[0].copied


def copying_microseconds(work: Work, backward: bool) -> float:
    """For the copy of the weights that a pass makes before its first step."""
    products = _products(work, backward)[0]
    read = _weight_count(work, products) * work.signature.weight_dtype.itemsize * products[0].copied
    return (read + _copy_bytes(work, products)) / rates.HBM_BYTES_PER_MICROSECOND


def _tile_cycles(work: Work, product: Product, tiling: Streamed, turn: float) -> float:
    """The first piece must arrive before the pipeline can hide the others."""
    lines = tiling.samples + product.gates * product.columns
    piece = lines * product.piece * product.parts * work.signature.dtype.itemsize / L2_BYTES_PER_CYCLE
    turns = cdiv(product.share, product.piece)
    return L2_LATENCY + max(piece + turns * turn, product.share / product.piece * piece + turn)


def step_cycles(launch: Launch, work: Work, backward: bool) -> tuple[float, dict[str, Estimate]]:
    """Also returns the model's traces, by title."""
    kernel, blocks, (products, tiling) = launch.kernel, work.plan.grid[0], _products(work, backward)
    # The time loop is the longest that announces its block to the others.
    waiting = [
        each for each in loops(disassemble(kernel.asm["cubin"])) if any(one.name in ("RED", "REDG") for one in each)
    ]
    step = max(waiting, key=len)
    found = dot_loops(kernel, step[:-1])
    inside = {each.address for loop in found for each in loop.code}
    rest = replay_straight(tuple(each for each in step if each.address not in inside), kernel.metadata.num_warps)
    # The compiler unrolls the shortest dot loops, whose instructions are then among the rest.
    looping = sorted(range(len(products)), key=lambda n: -cdiv(products[n].share, products[n].piece))[: len(found)]
    turns = {n: loop.cycles(products[n].stages) for n, loop in zip(sorted(looping), found, strict=True)}

    cycles = rest.cycles * cdiv(tile_count(tiling, work.signature.hidden, work.batch), blocks)
    for n, product in enumerate(products):
        cycles += (1 + (product.splits > 1)) * rates.GRID_BARRIER * CYCLES_PER_MICROSECOND
        rounds = cdiv(product_tiles(product, tiling, work.batch), blocks)
        cycles += rounds * _tile_cycles(work, product, tiling, turns.get(n, 0))
    if (weights := _copy_bytes(work, products)) > rates.L2_BYTES:
        cycles = max(cycles, weights / rates.HBM_BYTES_PER_MICROSECOND * CYCLES_PER_MICROSECOND)
    parts = {f"dot loop {index}, {each.bytes} bytes a turn": replay_straight(*each) for index, each in enumerate(found)}
    return cycles, parts | {"the rest of a step": rest}
