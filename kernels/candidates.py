"""Other plans than a call's default, for `tune` and the sweep to time."""

from collections.abc import Iterator

import torch

from ..call import Signature
from .plan import Limits, Plan, Resident, make_plan, resident, streamed_plan, streamed_tilings

MOST_SLOWER = 1.3  # than the default, by the estimate: a plan beyond that is not worth compiling


def _shared_plans(default: Plan, s: Signature, batch: int, limits: Limits) -> Iterator[tuple[str, Plan]]:
    limit = MOST_SLOWER * resident.step_nanoseconds(default, s.cell, batch, s.directions, limits)
    for plan in resident.shared_plans(s.cell, s.hidden, batch, s.directions, limits, allows=lambda tiling: True):
        t = plan.tiling
        if isinstance(t, Resident) and resident.step_nanoseconds(plan, s.cell, batch, s.directions, limits) <= limit:
            yield f"{t.units} units" + ", 2 tiles" * (t.tiles == 2) + ", cluster" * t.in_cluster, plan


def _other_orders(tiling: Resident) -> Iterator[tuple[str, Resident]]:
    """The same work, with its loads issued at other times."""
    if tiling.tiles == 1:
        yield "no prefetch", tiling._replace(ahead=0)
        yield "loads first", tiling._replace(loads_first=True)
    elif tiling.uses_mailboxes:
        yield "late peek", tiling._replace(peeks="after the product")
        yield "no peek", tiling._replace(peeks="")


def _other_plans(default: Plan, s: Signature, batch: int, limits: Limits) -> Iterator[tuple[str, Plan]]:
    if isinstance(default.tiling, Resident) and default.tiling.blocks == 1:
        for tiling in resident.one_block_tilings(s.cell, s.hidden):
            yield f"{tiling.samples} samples", resident.one_block_plan(tiling, batch, s.directions)
    elif isinstance(default.tiling, Resident):
        yield from _shared_plans(default, s, batch, limits)
        for name, tiling in _other_orders(default.tiling):
            yield name, default._replace(tiling=tiling)
    if default.family != "resident" or s.hidden > 512:
        for each in streamed_tilings(s, limits.sms):
            yield f"streamed, {each.units} units", streamed_plan(each, s, batch, "")


def candidate_plans(signature: Signature, batch: int, limits: Limits) -> dict[str, Plan]:
    """By name, with "default" first."""
    s, default = signature, make_plan(signature, batch, limits)
    alone = make_plan(s.of_layer(0), batch, limits)
    plans = {"default": default} | ({"layer by layer": alone} if default.layers > 1 else {})
    plans |= {name: plan for name, plan in _other_plans(alone, s, batch, limits) if plan.tiling != alone.tiling}
    if limits.is_hopper and s.dtype == torch.float32 and not s.exact and not s.one_step:
        plans["grouped products"] = default._replace(grouped=True)
    return plans
