"""From a shape and a device to a way of running it. Pure arithmetic: nothing is timed, and Triton is not needed."""

from ...call import Signature
from .products import MOST_SMALL_ROWS, PROJECTION_TILE, gradient_tile, most_rows_of_small_call
from .resident import CHUNK, WIDEST, best_resident_plan
from .sizes import Limits, Plan, Product, Resident, SmallTile, Streamed, cdiv
from .streamed import best_streamed_plan, product_tiles, step_products, streamed_plan, streamed_tilings, tile_count
from .wavefront import relay_of, wavefront_plan

__all__ = [
    "CHUNK", "MOST_SMALL_ROWS", "PROJECTION_TILE", "WIDEST", "Limits", "Plan", "Product", "Resident", "SmallTile",
    "Streamed", "cdiv", "gradient_tile", "make_plan", "most_rows_of_small_call", "product_tiles", "relay_of",
    "step_products", "streamed_plan", "streamed_tilings", "tile_count",
]  # fmt: skip


def make_plan(signature: Signature, batch: int, limits: Limits) -> Plan:
    s, batch = signature, max(batch, 1)
    if len(s.cell.stages) > 1:
        reason = "a step of this cell has two matmuls in a row"
    elif s.projected and not s.folded:
        reason = "the projection is a second matmul in each step"
    elif s.one_step:
        reason = "a single step does both matmuls and the update in one launch"
    elif s.exact:
        reason = "TF32 is off, so float32 must be exact"
    elif plan := best_resident_plan(s.cell, s.hidden, batch, s.directions, limits):
        return wavefront_plan(s, batch, limits) or plan
    elif s.hidden > WIDEST:
        reason = f"W_hh does not fit on the chip beyond a width of {WIDEST}"
    else:
        reason = f"W_hh does not fit in the registers and shared memory of {limits.sms} SMs"
    return best_streamed_plan(s, batch, limits.sms, reason)
