"""From a shape and a device to a way of running it. Pure arithmetic: nothing is timed, and Triton is not needed."""

from typing import NamedTuple

from ..call import Signature
from ..definitions.cell import Cell

WARPS = 8
CHUNK = 128  # columns of W_hh in one piece, where blocks share a layer: 16 for each warp
WEIGHT_REGISTERS = 144  # of a thread's 255; with more, the time loops spill
WIDEST = 1024


class Resident(NamedTuple):
    """Compile-time sizes of the resident kernels. In a kernel it is TILING."""

    blocks: int  # that share a layer's hidden units
    units: int  # in a block
    samples: int  # in a tile
    tiles: int  # that a block takes turns on
    chunks: int  # the width, padded, is chunks * chunk
    chunk: int
    warps: int
    forward_splits: int  # warps that share a dot product
    backward_splits: int
    directions_in_turn: bool = False  # the device holds only one at a time
    early: bool = False  # a block starts reading the next tile's message before it works on this one
    ahead: int = 3  # steps between the prefetch of a row and its use: enough to cover a read from HBM


class Streamed(NamedTuple):
    """Compile-time sizes of the streamed kernels."""

    samples: int
    units: int
    depth: int
    warps: int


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
    sizes = cdiv(hidden, units), units, 8, tiles, cdiv(hidden, CHUNK), CHUNK, WARPS, CHUNK // units, 1
    return Resident(*sizes, early=tiles > 2)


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
        return [Resident(1, units, samples, 1, 1, units, warps, 1, min(4, warps)) for samples in sizes]
    if hidden > WIDEST or not (fitting := fitting_units(cell, hidden)):
        return []
    return [shared_tiling(hidden, units, 1) for units in fitting[-2:]] + [shared_tiling(hidden, fitting[-1], 2)]


def resident_plan(tiling: Resident, batch: int, directions: int, sms: int) -> Plan | None:
    """Blocks that wait for each other must all be running, and eight warps take a whole SM's registers."""
    if tiling.blocks == 1:  # none waits for another
        return Plan(tiling, (cdiv(batch, tiling.samples), directions), "W_hh fits in the registers of 1 block")
    room = sms * (WARPS // tiling.warps) // (tiling.blocks * directions)
    if not room:
        return None
    wanted = cdiv(batch, tiling.samples * tiling.tiles)
    groups = cdiv(wanted, cdiv(wanted, room))  # the fewest that need no extra round
    reason = f"W_hh fits in the registers of {tiling.blocks} block{'s' * (tiling.blocks > 1)}"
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


def streamed_tilings(exact: bool) -> tuple[Streamed, Streamed]:
    """Beyond 32 samples `tl.dot` becomes `wgmma` or `tcgen05`, whose operands Triton can overwrite in flight."""
    return Streamed(16, 16, 32 if exact else 64, 4), Streamed(32, 32, 32, 4)


def tile_count(tiling: Streamed, hidden: int, batch: int) -> int:
    return cdiv(batch, tiling.samples) * cdiv(hidden, tiling.units)


def streamed_plan(tiling: Streamed, signature: Signature, batch: int, sms: int, reason: str) -> Plan:
    """Blocks that wait for each other must all be running, so each takes several tiles if need be."""
    s, tiles = signature, tile_count(tiling, signature.hidden, batch)
    blocks = cdiv(tiles, cdiv(tiles, max(1, sms // s.directions)))  # the fewest that need no extra round
    return Plan(tiling, (blocks, s.directions), reason, s.one_step and len(s.cell.stages) == 1 and not s.projected)


def make_plan(signature: Signature, batch: int, sms: int) -> Plan:
    s, batch = signature, max(batch, 1)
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
    small, large = streamed_tilings(s.exact)
    # Large tiles reread less, but only pay once there are enough of them to keep the device busy.
    busy = batch > small.samples and 2 * tile_count(large, s.hidden, batch) * s.directions >= sms
    return streamed_plan(large if busy else small, s, batch, sms, reason)


def most_rows_of_small_call(signature: Signature) -> int:
    """Up to here a layer's products take two launches of ours; beyond, cuBLAS's speed is worth its host time.

    A tile of a weight's gradient runs through all the rows, so their number is bounded however narrow the layer is.
    """
    s = signature
    return min(4096, 2**30 // (s.cell.gates * s.hidden * max(s.features, s.width)))
