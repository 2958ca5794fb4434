"""From a shape and a device to a way of running it. Pure arithmetic: nothing is timed, and Triton is not needed."""

from functools import lru_cache
from typing import NamedTuple

from .spec import CELLS, Cell

WARPS = 8
CHUNK = 128  # columns of W_hh in one piece, where blocks share a layer: 16 for each warp
WEIGHT_REGISTERS = 144  # of a thread's 255; with more, the time loops spill
WIDEST = 1024


class Resident(NamedTuple):
    """Compile-time sizes of the resident kernels. In a kernel it is P."""

    blocks: int  # that share a layer's hidden units
    units: int  # in a block
    samples: int  # in a tile
    tiles: int  # that a block takes turns on
    chunks: int  # the width, padded, is chunks * chunk
    chunk: int
    warps: int
    forward_splits: int  # warps that share a dot product
    backward_splits: int
    packed: bool = False  # blocks exchange 16-bit values, not float32
    early: bool = False  # a block starts reading the next tile's message before it works on this one
    ahead: int = 3  # steps between the prefetch of a row and its use: enough to cover a read from HBM


class Stepwise(NamedTuple):
    samples: int
    units: int
    depth: int
    warps: int


class Plan(NamedTuple):
    tiling: Resident | Stepwise
    grid: tuple[int, int]  # the second is the number of directions in one launch
    reason: str

    @property
    def groups(self) -> int:
        """Of resident blocks. A group works on the same samples."""
        assert isinstance(self.tiling, Resident)
        return self.grid[0] // self.tiling.blocks

    @property
    def family(self) -> str:
        return "resident" if isinstance(self.tiling, Resident) else "stepwise"


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def shared_tiling(hidden: int, units: int, tiles: int, half: bool) -> Resident:
    """Packing costs a bit of precision, which only pays once a message takes longer to read than to arrive."""
    sizes = _cdiv(hidden, units), units, 8, tiles, _cdiv(hidden, CHUNK), CHUNK, WARPS, CHUNK // units, 1
    return Resident(*sizes, packed=half and hidden > 2 * CHUNK, early=tiles > 2)


def fitting_units(cell: Cell, hidden: int) -> list[int]:
    """The shares of a wide layer that a block can hold. Peepholes take the registers that 64 units would need."""
    padded = _cdiv(hidden, CHUNK) * CHUNK
    choices = (16, 32) if cell.peepholes else (16, 32, 64)
    return [units for units in choices if cell.gates * units * padded <= WEIGHT_REGISTERS * 2 * 32 * WARPS]


def resident_tilings(cell: Cell, hidden: int, half: bool) -> list[Resident]:
    """A layer's size classes, from the shortest step to the most samples at once."""
    if hidden <= CHUNK:
        units = max(32, 1 << (hidden - 1).bit_length())
        warps = units // 16
        # Fewer samples in a block spread the activations over more SMs. Peepholes leave no registers for eight.
        sizes = (2, 4) if cell.peepholes else (2, 4, 8)
        return [Resident(1, units, samples, 1, 1, units, warps, 1, min(4, warps)) for samples in sizes]
    if hidden > WIDEST or not (fitting := fitting_units(cell, hidden)):
        return []
    # Four tiles hide the exchange fully, but in float32 their mailboxes would crowd L2.
    turns = (2, 4) if half and fitting[-1] == 16 else (2,)
    alone = [shared_tiling(hidden, units, 1, half) for units in fitting[-2:]]
    return alone + [shared_tiling(hidden, fitting[-1], tiles, half) for tiles in turns]


def resident_plan(tiling: Resident, batch: int, directions: int, sms: int) -> Plan | None:
    """Blocks that wait for each other must all be running, and eight warps take a whole SM's registers."""
    room = sms * (WARPS // tiling.warps) // (tiling.blocks * directions)
    if not room:
        return None
    wanted = _cdiv(batch, tiling.samples * tiling.tiles)
    groups = _cdiv(wanted, _cdiv(wanted, room))  # the fewest that need no extra round
    reason = f"W_hh fits in the registers of {tiling.blocks} block{'s' * (tiling.blocks > 1)}"
    return Plan(tiling, (groups * tiling.blocks, directions), reason)


def _resident(cell: Cell, hidden: int, batch: int, directions: int, half: bool, sms: int) -> Plan | None:
    for together in range(directions, 0, -1):
        plan = None
        for tiling in resident_tilings(cell, hidden, half):
            plan = resident_plan(tiling, batch, together, sms)
            if plan and plan.groups * tiling.samples * tiling.tiles >= batch:
                break
        if plan:
            return plan
    return None


def stepwise_tilings(exact: bool) -> tuple[Stepwise, Stepwise]:
    return Stepwise(16, 16, 32 if exact else 64, 4), Stepwise(32, 32, 32, 4)


def stepwise_plan(tiling: Stepwise, hidden: int, batch: int, directions: int, reason: str) -> Plan:
    return Plan(tiling, (_cdiv(batch, tiling.samples) * _cdiv(hidden, tiling.units), directions), reason)


@lru_cache(maxsize=4096)
def make_plan(
    cell_name: str, hidden: int, batch: int, directions: int, one_step: bool, exact: bool, half: bool, sms: int
) -> Plan:
    """`half` is for the 16-bit types."""
    cell, batch = CELLS[cell_name], max(batch, 1)
    if len(cell.stages) > 1:
        reason = "a step of this cell has two matmuls in a row"
    elif one_step:
        reason = "a single step does both matmuls and the update in one launch"
    elif exact:
        reason = "TF32 is off, so float32 must be exact"
    elif plan := _resident(cell, hidden, batch, directions, half, sms):
        return plan
    elif hidden > WIDEST:
        reason = f"W_hh does not fit in registers beyond a width of {WIDEST}"
    else:
        reason = f"W_hh does not fit in the registers of {sms} SMs"
    small, large = (stepwise_plan(tiling, hidden, batch, directions, reason) for tiling in stepwise_tilings(exact))
    # Large tiles reread less, but only pay once there are enough of them to keep the device busy.
    return large if batch > 32 and 2 * large.grid[0] * directions >= sms else small
