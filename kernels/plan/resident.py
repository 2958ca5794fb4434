"""Plans for the resident kernels."""

from collections.abc import Callable, Iterator

from ...definitions.cell import Cell
from .sizes import Limits, Plan, Resident, cdiv

WARPS = 8
CHUNK = 128  # columns of W_hh in one piece, where blocks share a layer: 16 for each warp
SAMPLES = 8  # in a tile, where blocks share a layer
WIDEST = 1024
WEIGHT_REGISTERS = 144  # of a thread's 255; with more, the time loops spill
WEIGHT_REGISTERS_BESIDE_PARKED = 112  # the pieces that come from shared memory need some too
WORKING_BYTES = 40 * 1024  # of shared memory, for the operands and the partial sums
LARGEST_CLUSTER = 16


def one_block_tilings(cell: Cell, hidden: int) -> list[Resident]:
    """From the shortest step to the most samples at once."""
    units = max(32, 1 << (hidden - 1).bit_length())
    # Fewer samples in a block spread the activations over more SMs. Peepholes leave no registers for eight.
    sizes = (2, 4) if cell.peepholes else (2, 4, 8)
    return [Resident(1, units, samples, 1, 1, units, units // 16) for samples in sizes]


def one_block_plan(tiling: Resident, batch: int, directions: int) -> Plan:
    return Plan(tiling, (cdiv(batch, tiling.samples), directions), "W_hh fits in the registers of 1 block")


def _best_in_one_block(cell: Cell, hidden: int, batch: int, directions: int, sms: int) -> Plan:
    """With the fewest samples in a block that let the whole batch run at once, or else the most."""
    for tiling in one_block_tilings(cell, hidden):
        if cdiv(batch, tiling.samples) * directions <= sms * (WARPS // tiling.warps):
            break
    return one_block_plan(tiling, batch, directions)


def shared_tiling(cell: Cell, hidden: int, units: int, tiles: int, in_cluster: bool) -> Resident:
    chunks, piece_registers = cdiv(hidden, CHUNK), units * CHUNK // (2 * 32 * WARPS)
    pieces = cell.gates * chunks
    fits = pieces * piece_registers <= WEIGHT_REGISTERS
    return Resident(
        blocks=cdiv(hidden, units),
        units=units,
        samples=SAMPLES,
        tiles=tiles,
        chunks=chunks,
        chunk=CHUNK,
        warps=WARPS,
        splits=CHUNK // units,
        in_cluster=in_cluster,
        parked=0 if fits else pieces - WEIGHT_REGISTERS_BESIDE_PARKED // piece_registers,
        peeks="before the product" if tiles > 1 and not in_cluster else "",
        loads_first=tiles > 1,
        ahead=3 if tiles == 1 else 0,
    )


def _shared_bytes(tiling: Resident) -> int:
    t = tiling
    slots = 2 * t.tiles * 4 * t.samples * t.blocks * t.units if t.in_cluster else 0
    return 2 * t.parked * t.units * t.chunk + slots + WORKING_BYTES


def _shared_tilings(cell: Cell, hidden: int, limits: Limits) -> Iterator[Resident]:
    for units in (16, 32) if cell.peepholes else (16, 32, 64):  # peepholes take the registers that 64 would need
        may_be_cluster = units > 16 and cdiv(hidden, units) <= LARGEST_CLUSTER and limits.is_hopper
        for in_cluster in (False, True)[: 1 + may_be_cluster]:
            for tiles in (1, 2):
                tiling = shared_tiling(cell, hidden, units, tiles, in_cluster)
                if _shared_bytes(tiling) <= limits.shared_bytes:
                    yield tiling


def _rounds(tiling: Resident, batch: int, groups: int) -> int:
    return cdiv(batch, groups * tiling.tiles * tiling.samples)


def _samples_in_use(tiling: Resident, batch: int, groups: int) -> int:
    """Of a tile. The kernels' `samples_in_use` finds the same from the grid."""
    return cdiv(batch, _rounds(tiling, batch, groups) * groups * tiling.tiles) if tiling.in_cluster else tiling.samples


def _shared_plan(tiling: Resident, batch: int, directions: int, limits: Limits) -> Plan | None:
    """Blocks that wait for each other must all be running, and eight warps take a whole SM's registers."""
    at_once = limits.clusters(tiling.blocks) if tiling.in_cluster else limits.sms // tiling.blocks
    if not at_once:
        return None
    room = max(at_once // directions, 1)
    if at_once < directions and not tiling.in_cluster:  # clusters simply wait for room
        tiling, directions = tiling._replace(directions_in_turn=True), 1
    # The fewest groups that need no extra round.
    groups = cdiv(batch, _rounds(tiling, batch, room) * tiling.tiles * _samples_in_use(tiling, batch, room))
    memory = "registers and shared memory" if tiling.parked else "registers"
    owners = f"a cluster of {tiling.blocks} blocks" if tiling.in_cluster else f"{tiling.blocks} blocks"
    return Plan(tiling, (groups * tiling.blocks, directions), f"W_hh fits in the {memory} of {owners}")


def shared_plans(
    cell: Cell, hidden: int, batch: int, directions: int, limits: Limits, allows: Callable[[Resident], bool]
) -> list[Plan]:
    """Every allowed way in which several blocks of this device can share the layer."""
    tilings = filter(allows, _shared_tilings(cell, hidden, limits) if hidden <= WIDEST else ())
    return [plan for each in tilings if (plan := _shared_plan(each, batch, directions, limits))]


def step_nanoseconds(plan: Plan, cell: Cell, batch: int, directions: int, limits: Limits) -> float:
    """A rough estimate, to choose whether to park weights, and to leave hopeless plans untimed.

    A turn has a fixed cost, and one for each KB of weights. A lone tile then waits for its whole message, and one of
    two mostly for the reading.
    """
    t = plan.tiling
    assert isinstance(t, Resident)
    kilobytes = t.units * t.chunk * 2 / 1024
    work = 330 + 3.5 * cell.gates * t.chunks * kilobytes + 3 * t.parked * kilobytes
    message = _samples_in_use(t, batch, plan.groups) * t.blocks * t.units * 4 / 1024
    if t.in_cluster:
        turn = work + (130 + 20 * message if t.tiles == 1 else 8 * message)
        in_turn = cdiv(plan.groups * directions, limits.clusters(t.blocks))
    else:
        turn = work + (500 + 18 * message if t.tiles == 1 else 200 + 14 * message)
        in_turn = directions // plan.grid[1]
    return in_turn * _rounds(t, batch, plan.groups) * t.tiles * turn


def _may_be_default(tiling: Resident) -> bool:
    """The rest is left to `tune` and the sweep, which check what they time.

    No GPU has run the clusters' instructions. Parked weights pay by halving the turns, so with two tiles, and with 64
    units the cycle model has them lose as often as they win.
    """
    return not tiling.in_cluster and (not tiling.parked or (tiling.units == 32 and tiling.tiles == 2))


def best_resident_plan(cell: Cell, hidden: int, batch: int, directions: int, limits: Limits) -> Plan | None:
    if hidden <= CHUNK:
        return _best_in_one_block(cell, hidden, batch, directions, limits.sms)
    plans = shared_plans(cell, hidden, batch, directions, limits, _may_be_default)
    plans = [plan for plan in plans if plan.grid[1] == directions] or plans
    # The fewest units in a block that give each tile of samples blocks of its own.
    for plan in plans:
        if isinstance(plan.tiling, Resident) and plan.tiling.tiles == 1 and plan.groups * SAMPLES >= batch:
            return plan
    # Or else the most that registers hold, with two tiles, unless parking twice as many saves enough rounds.
    in_registers = [plan for plan in plans if isinstance(plan.tiling, Resident) and not plan.tiling.parked]
    return min(
        in_registers[-1:] + plans[-1:],
        key=lambda plan: step_nanoseconds(plan, cell, batch, directions, limits),
        default=None,
    )
