"""From a shape and a device to a way of running it. Pure arithmetic: nothing is timed, and Triton is not needed."""

from dataclasses import dataclass
from functools import lru_cache

from .spec import CELLS, Cell

WARPS = 8
CHUNK = 128  # columns of W_hh in one piece, where blocks share a layer: 16 for each warp
WEIGHT_REGISTERS = 144  # of a thread's 255; with more, the time loops spill
WIDEST = 1024


@dataclass(frozen=True)
class Resident:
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


@dataclass(frozen=True)
class Stepwise:
    samples: int
    units: int
    depth: int
    warps: int


@dataclass(frozen=True)
class Plan:
    tiling: Resident | Stepwise
    grid: tuple[int, int]  # the second is the number of directions in one launch
    reason: str

    @property
    def family(self) -> str:
        return "resident" if isinstance(self.tiling, Resident) else "stepwise"


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _weight_registers(cell: Cell, tiling: Resident) -> int:
    return cell.gates * tiling.units * tiling.chunks * tiling.chunk // (2 * 32 * tiling.warps)


def _resident_tilings(cell: Cell, hidden: int) -> list[Resident]:
    """Those that fit in registers, from the shortest step to the most samples at once."""
    units = max(32, 1 << (hidden - 1).bit_length())
    warps = min(WARPS, units // 16)
    # Fewer samples in a block spread the activations over more SMs. Peepholes leave no registers for eight.
    sizes = (2, 4) if cell.peepholes else (2, 4, 8)
    if hidden <= CHUNK:
        return [Resident(1, units, samples, 1, 1, units, warps, 1, min(4, warps)) for samples in sizes]

    def shared(units: int, tiles: int) -> Resident:
        return Resident(_cdiv(hidden, units), units, 8, tiles, _cdiv(hidden, CHUNK), CHUNK, WARPS, CHUNK // units, 1)

    widths = (16, 32) if cell.peepholes else (16, 32, 64)
    fitting = [units for units in widths if _weight_registers(cell, shared(units, 1)) <= WEIGHT_REGISTERS]
    if hidden > WIDEST or not fitting:
        return []
    return [shared(units, 1) for units in fitting[-2:]] + [shared(fitting[-1], 2)]


def _resident(cell: Cell, hidden: int, batch: int, directions: int, sms: int) -> Plan | None:
    tilings = _resident_tilings(cell, hidden)
    for together in range(directions, 0, -1):
        for tiling in tilings:
            # Blocks that wait for each other must all be running, and each takes a whole SM's registers.
            room = sms * (WARPS // tiling.warps) // (tiling.blocks * together)
            if tiling.blocks == 1:
                room = max(room, 1)
            wanted = _cdiv(batch, tiling.samples * tiling.tiles)
            if room and (wanted <= room or tiling is tilings[-1]):
                groups = _cdiv(wanted, _cdiv(wanted, room))  # the fewest that need no extra round
                reason = f"W_hh fits in the registers of {tiling.blocks} block{'s' * (tiling.blocks > 1)}"
                return Plan(tiling, (groups * tiling.blocks, together), reason)
    return None


def _stepwise(hidden: int, batch: int, directions: int, exact: bool, sms: int, reason: str) -> Plan:
    """Large tiles reread less, but only pay once there are enough of them to keep the device busy."""
    small, large = Stepwise(16, 16, 32 if exact else 64, 4), Stepwise(64, 32, 32, 8)
    busy = batch > 32 and 2 * _cdiv(batch, large.samples) * _cdiv(hidden, large.units) * directions >= sms
    tiling = large if busy else small
    return Plan(tiling, (_cdiv(batch, tiling.samples) * _cdiv(hidden, tiling.units), directions), reason)


@lru_cache(maxsize=4096)
def make_plan(cell_name: str, hidden: int, batch: int, directions: int, one_step: bool, exact: bool, sms: int) -> Plan:
    cell, batch = CELLS[cell_name], max(batch, 1)
    if len(cell.stages) > 1:
        reason = "a step of this cell has two matmuls in a row"
    elif one_step:
        reason = "a single step does both matmuls and the update in one launch"
    elif exact:
        reason = "TF32 is off, so float32 must be exact"
    elif plan := _resident(cell, hidden, batch, directions, sms):
        return plan
    else:
        reason = f"W_hh does not fit in the registers of {sms} SMs"
    return _stepwise(hidden, batch, directions, exact, sms, reason)
