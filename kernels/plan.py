"""From a shape and a device to a way of running it. Pure arithmetic: nothing is timed, and Triton is not needed."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..call import Signature
from ..definitions.cell import Cell

WARPS = 8
CHUNK = 128  # columns of W_hh in one piece, where blocks share a layer: 16 for each warp
WEIGHT_REGISTERS = 144  # of a thread's 255; with more, the time loops spill
WIDEST = 1024
MOST_SMALL_ROWS = 4096  # of steps times batch: above this, the products go to cuBLAS at any width
PIECE_BYTES, PIECE_STAGES = 24 * 1024, 4  # a streamed product buffers three pieces, within sm_86's 99 KB
BARRIER_BYTES = 80 * 1024  # what an SM could read from L2 while it waits at a grid barrier


class Limits(NamedTuple):
    """What the plans need to know of a device."""

    sms: int
    shared_bytes: int  # of one block
    is_hopper: bool
    clusters: Callable[[int], int]  # how many clusters of that many blocks run at once


class Resident(NamedTuple):
    """Compile-time sizes of the resident kernels. In a kernel it is TILING."""

    blocks: int  # that share a layer's hidden units
    units: int  # in a block
    samples: int  # in a tile
    tiles: int  # that a block takes turns on
    chunks: int  # the width, padded, is chunks * chunk
    chunk: int
    warps: int
    splits: int = 1  # warps that share a forward dot product
    directions_in_turn: bool = False  # the device holds only one at a time
    early: bool = False  # a block starts reading the next tile's message before it works on this one
    ahead: int = 3  # steps between the prefetch of a row and its use: enough to cover a read from HBM
    in_cluster: bool = False  # the blocks write into each other's shared memory
    parked: int = 0  # pieces of W_hh, each [units, chunk], that a block keeps in shared memory
    loads_first: bool = False
    probe: int = 0

    @property
    def uses_mailboxes(self) -> bool:
        return self.blocks > 1 and not self.in_cluster


class Streamed(NamedTuple):
    """Compile-time sizes of the streamed kernels."""

    samples: int  # in a tile
    units: int
    depth: int  # that a single step multiplies at a time
    warps: int
    sms: int  # that a direction may use


class Product(NamedTuple):
    """One matmul of a streamed step, from [batch, depth] to [batch, gates, width], and how the blocks share it."""

    gates: int
    width: int
    depth: int
    of_projection: bool  # the matrix is W_hr, and not W_hh
    first_row: int  # of the matrix
    transposed: bool  # the depth runs along the matrix's rows, as it does backward
    parts: int  # that stand for each value: two for exact float32
    copied: bool  # the pass reads the weights from a copy that it makes first
    columns: int  # of a tile, in each gate
    splits: int  # tiles that share the depth, and leave partial sums
    share: int  # of the depth, for each of them
    piece: int  # of the depth, multiplied at a time
    stages: int  # of the pipeline that loads the pieces


class Plan(NamedTuple):
    tiling: Resident | Streamed
    grid: tuple[int, int]  # the second is the number of directions that run at once
    reason: str
    single_step: bool = False  # forward is one launch that also projects the input

    @property
    def groups(self) -> int:
        """Of resident blocks. A group works on the same samples."""
        assert isinstance(self.tiling, Resident)
        return self.grid[0] // self.tiling.blocks

    @property
    def family(self) -> str:
        return "resident" if isinstance(self.tiling, Resident) else "stepwise" if self.single_step else "streamed"


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def shared_tiling(hidden: int, units: int, tiles: int) -> Resident:
    sizes = cdiv(hidden, units), units, 8, tiles, cdiv(hidden, CHUNK), CHUNK, WARPS, CHUNK // units
    return Resident(*sizes, early=tiles > 1, loads_first=tiles > 1, ahead=0)


def fitting_units(cell: Cell, hidden: int) -> list[int]:
    """The shares of a wide layer that a block can hold. Peepholes take the registers that 64 units would need."""
    padded = cdiv(hidden, CHUNK) * CHUNK
    choices = (16, 32) if cell.peepholes else (16, 32, 64)
    return [units for units in choices if cell.gates * units * padded <= WEIGHT_REGISTERS * 2 * 32 * WARPS]


def resident_tilings(cell: Cell, hidden: int) -> list[Resident]:
    """A layer's size classes, from the shortest step to the most samples at once."""
    if hidden <= CHUNK:
        units = max(32, 1 << (hidden - 1).bit_length())
        warps = units // 16
        # Fewer samples in a block spread the activations over more SMs. Peepholes leave no registers for eight.
        sizes = (2, 4) if cell.peepholes else (2, 4, 8)
        return [Resident(1, units, samples, 1, 1, units, warps) for samples in sizes]
    if hidden > WIDEST or not (fitting := fitting_units(cell, hidden)):
        return []
    return [shared_tiling(hidden, units, 1) for units in fitting] + [shared_tiling(hidden, fitting[-1], 2)]


def resident_plan(tiling: Resident, batch: int, directions: int, sms: int) -> Plan | None:
    """Blocks that wait for each other must all be running, and eight warps take a whole SM's registers."""
    if tiling.blocks == 1:  # none waits for another
        return Plan(tiling, (cdiv(batch, tiling.samples), directions), "W_hh fits in the registers of 1 block")
    room = sms // (tiling.blocks * directions)
    if not room:
        return None
    wanted = cdiv(batch, tiling.samples * tiling.tiles)
    groups = cdiv(wanted, cdiv(wanted, room))  # the fewest that need no extra round
    reason = f"W_hh fits in the registers of {tiling.blocks} blocks"
    return Plan(tiling, (groups * tiling.blocks, directions), reason)


def _one_block(cell: Cell, hidden: int, batch: int, directions: int, sms: int) -> Plan | None:
    """With the fewest samples in a block that let the whole batch run at once, or else the most."""
    for tiling in resident_tilings(cell, hidden):
        if cdiv(batch, tiling.samples) * directions <= sms * (WARPS // tiling.warps):
            break
    return resident_plan(tiling, batch, directions, sms)


def _resident(cell: Cell, hidden: int, batch: int, directions: int, sms: int) -> Plan | None:
    if hidden <= CHUNK:
        return _one_block(cell, hidden, batch, directions, sms)
    for together in range(directions, 0, -1):
        plan = None
        for tiling in resident_tilings(cell, hidden):
            plan = resident_plan(tiling, batch, together, sms)
            if plan and plan.groups * tiling.samples * tiling.tiles >= batch:
                break
        if plan:
            return plan._replace(tiling=tiling._replace(directions_in_turn=together < directions))
    return None


def streamed_tilings(signature: Signature, sms: int) -> tuple[Streamed, Streamed]:
    """Beyond 32 samples `tl.dot` becomes `wgmma` or `tcgen05`, whose operands Triton can overwrite in flight."""
    s, room = signature, max(1, sms // signature.directions)
    # Each tile of samples reads the weights again, which only pays while there are idle SMs to do it.
    samples = 16 if 2 * cdiv(s.hidden, 16) <= room else 32
    warps = 8 if samples == 32 and s.cell.peepholes else 4  # peepholes take more registers than four would have
    return Streamed(samples, 16, 32 if s.exact else 64, warps, room), Streamed(32, 32, 32, 8, room)


def tile_count(tiling: Streamed, hidden: int, batch: int) -> int:
    return cdiv(batch, tiling.samples) * cdiv(hidden, tiling.units)


def _product(
    s: Signature,
    tiling: Streamed,
    gates: int,
    width: int,
    depth: int,
    of_projection: bool,
    first_row: int,
    transposed: bool,
) -> Product:
    parts, columns, share = 1 + s.exact, tiling.units, depth
    value_bytes = parts * s.dtype.itemsize
    # A deep product with one gate has few tiles, and each reads much for little. Wider tiles that share the depth fill
    # the device and read less, for one more barrier and the partial sums.
    if gates == 1 and (tiling.samples + columns) * depth * value_bytes > 2 * BARRIER_BYTES:
        splits = min(tiling.sms // cdiv(width, 4 * columns), depth // 128, 16)
        if splits > 1:
            columns, share = 4 * columns, cdiv(depth, 16 * splits) * 16
    piece, lines = 16, tiling.samples + (columns << (gates - 1).bit_length())
    while piece < min(share, 128) and lines * 2 * piece * value_bytes <= PIECE_BYTES:
        piece *= 2
    sharing = (columns, cdiv(depth, share), share, piece, PIECE_STAGES)
    return Product(gates, width, depth, of_projection, first_row, transposed, parts, not s.one_step, *sharing)


def step_products(signature: Signature, tiling: Streamed, backward: bool) -> list[Product]:
    """In the order in which a step takes them. Backward starts with the first matmul of the step that follows."""
    s, first_row, matrices = signature, 0, []
    for stage in s.cell.stages:
        matrices.append((stage.gates, s.hidden, s.width, False, first_row))
        first_row += stage.gates * s.hidden
    matrices += [(1, s.width, s.hidden, True, 0)] * s.projected
    if backward:
        turned = matrices[:1] + matrices[:0:-1]
        matrices = [(1, depth, gates * width, of_projection, row) for gates, width, depth, of_projection, row in turned]
    return [_product(s, tiling, *each, backward) for each in matrices]


def product_tiles(product: Product, tiling: Streamed, batch: int) -> int:
    return cdiv(batch, tiling.samples) * cdiv(product.width, product.columns) * product.splits


def streamed_plan(tiling: Streamed, signature: Signature, batch: int, reason: str) -> Plan:
    """Blocks that wait for each other must all be running, so each takes several tiles if need be."""
    s, tiles = signature, tile_count(tiling, signature.hidden, batch)
    products = step_products(s, tiling, False) + step_products(s, tiling, True)
    blocks = min(tiling.sms, max(tiles, *[product_tiles(each, tiling, batch) for each in products]))
    return Plan(tiling, (blocks, s.directions), reason, s.one_step and len(s.cell.stages) == 1 and not s.projected)


def _lines_read(tiling: Streamed, signature: Signature, batch: int) -> int:
    """Of the operand and of W_hh, by the busiest block in a step. That is what a streamed step waits for."""
    rounds = cdiv(tile_count(tiling, signature.hidden, batch), tiling.sms)
    return rounds * (tiling.samples + signature.cell.gates * tiling.units)


def make_plan(signature: Signature, batch: int, limits: Limits) -> Plan:
    s, batch, sms = signature, max(batch, 1), limits.sms
    if len(s.cell.stages) > 1:
        reason = "a step of this cell has two matmuls in a row"
    elif s.projected and not s.folded:
        reason = "the projection is a second matmul in each step"
    elif s.one_step:
        reason = "a single step does both matmuls and the update in one launch"
    elif s.exact:
        reason = "TF32 is off, so float32 must be exact"
    elif plan := _resident(s.cell, s.hidden, batch, s.directions, sms):
        return plan
    elif s.hidden > WIDEST:
        reason = f"W_hh does not fit in registers beyond a width of {WIDEST}"
    else:
        reason = f"W_hh does not fit in the registers of {sms} SMs"
    tiling = min(streamed_tilings(s, sms), key=lambda each: _lines_read(each, s, batch))
    return streamed_plan(tiling, s, batch, reason)


def groups_products(signature: Signature, limits: Limits) -> bool:
    """Whether a large call's products go to the grouped kernel, and not to cuBLAS."""
    return limits.is_hopper and signature.dtype == torch.float32 and not signature.exact


def most_rows_of_small_call(signature: Signature) -> int:
    """Up to here a layer's products take two launches of ours; beyond, cuBLAS's speed is worth its host time.

    At the bound ours take an estimated 45 us more on the GPU, and cuBLAS's calls about 75 more on the host.
    A tile of a weight's gradient runs through all the rows, so their number is bounded however narrow the layer is.
    """
    s = signature
    return min(MOST_SMALL_ROWS, 2**29 // (s.cell.gates * s.hidden * max(s.features, s.width)))
