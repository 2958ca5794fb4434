"""Plans that run the layers of a stack side by side."""

from ...call import Signature
from .resident import CHUNK, one_block_plan, one_block_tilings, shared_plans
from .sizes import Limits, Plan, Relay, Resident, cdiv

MOST_LAYERS = 4  # in one launch: each adds its own d_pre to the backward pass's memory
RELAY_ROWS, RELAY_SHARE = 8, 16  # a relay's tile has that many rows, and each warp that much of a piece's depth
WIDEST = 512  # beyond, a relay's registers do not hold 16 columns of the backward pass
RELAY_WEIGHT_REGISTERS = 128
WIDEST_RELAY_BLOCK = 128  # columns: their partial sums take 32 KB of shared memory


def relay_of(signature: Signature, tiling: Resident, backward: bool) -> Relay:
    s, size = signature, signature.cell.gates * signature.hidden
    depth, width, stride = (size, s.hidden, s.cell.slots * s.hidden) if backward else (s.hidden, size, s.hidden)
    pieces, columns = cdiv(depth, tiling.warps * RELAY_SHARE), 16
    column_bytes = pieces * RELAY_SHARE * s.dtype.itemsize  # in one warp
    while columns < min(width, WIDEST_RELAY_BLOCK) and 2 * columns * column_bytes <= RELAY_WEIGHT_REGISTERS * 4 * 32:
        columns *= 2
    return Relay(backward, depth, width, stride, pieces, columns, cdiv(width, columns), tiling.warps)


def _suits_a_wavefront(tiling: Resident) -> bool:
    """With 64 units a step would be much longer than that of a layer that has the device to itself."""
    return tiling.uses_mailboxes and tiling.tiles == 1 and tiling.units <= 32 and not tiling.parked


def _plan_of_a_layer(s: Signature, batch: int, limits: Limits) -> Plan | None:
    """With one tiling whatever the batch, as each is a kernel to compile, and with the whole batch at once."""
    if s.hidden <= CHUNK:
        return one_block_plan(one_block_tilings(s.cell, s.hidden)[0], batch, 1)
    plans = shared_plans(s.cell, s.hidden, batch, 1, limits, _suits_a_wavefront)
    return plans[-1] if plans and plans[-1].groups * RELAY_ROWS >= batch else None


def wavefront_plan(signature: Signature, batch: int, limits: Limits) -> Plan | None:
    """If two layers or more fit on the device together, with the relays between them."""
    s = signature
    is_one_flow = s.layers > 1 and s.directions == 1 and not s.projected and not s.trace
    if not is_one_flow or s.hidden > WIDEST or not (plan := _plan_of_a_layer(s, batch, limits)):
        return None
    assert isinstance(plan.tiling, Resident)
    # A relay's turn takes as long as two to four steps, so that many groups take turns on each tile of samples.
    group = max(relay_of(s, plan.tiling, backward).blocks for backward in (False, True))
    fewest, useful = (cdiv(group * max(turns * batch // RELAY_ROWS, 1), plan.grid[0]) for turns in (2, 4))
    room = limits.sms // plan.grid[0]  # all these count rows of the grid
    most = min(MOST_LAYERS, (room + fewest) // (1 + fewest))
    if most < 2:
        return None
    layers = cdiv(s.layers, cdiv(s.layers, most))  # the fewest that need no extra launch
    relay_rows = min(useful, (room - layers) // (layers - 1))
    tiling = plan.tiling._replace(layers=min(s.layers, MOST_LAYERS))
    reason = f"{plan.reason}, and {layers} layers run side by side"
    return Plan(tiling, plan.grid, reason, layers=layers, relay_rows=relay_rows)
