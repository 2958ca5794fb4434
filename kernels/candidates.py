"""Other plans than a call's default, for `tune` and the sweep to time."""

from collections.abc import Iterator

from ..call import Signature
from .plan import Limits, Plan, Resident, make_plan, resident, streamed_plan, streamed_tilings

MOST_SLOWER = 1.6  # than the default, by the estimate: a plan beyond that is not worth compiling


def _resident_plans(default: Plan, s: Signature, batch: int, limits: Limits) -> Iterator[tuple[str, Plan]]:
    if s.hidden <= resident.CHUNK:
        for tiling in resident.one_block_tilings(s.cell, s.hidden):
            yield f"{tiling.samples} samples", resident.one_block_plan(tiling, batch, s.directions)
        return
    limit = MOST_SLOWER * resident.step_nanoseconds(default, s.cell, batch, s.directions, limits)
    for plan in resident.shared_plans(s.cell, s.hidden, batch, s.directions, limits):
        t = plan.tiling
        if isinstance(t, Resident) and resident.step_nanoseconds(plan, s.cell, batch, s.directions, limits) <= limit:
            yield f"{t.units} units" + ", 2 tiles" * (t.tiles == 2) + ", cluster" * t.in_cluster, plan


def candidate_plans(signature: Signature, batch: int, limits: Limits) -> dict[str, Plan]:
    """By name, with "default" first."""
    default = make_plan(signature, batch, limits)
    others = dict(_resident_plans(default, signature, batch, limits)) if default.family == "resident" else {}
    if default.family != "resident" or signature.hidden > 512:
        for each in streamed_tilings(signature, limits.sms):
            others[f"streamed, {each.units} units"] = streamed_plan(each, signature, batch, "")
    return {"default": default} | {name: plan for name, plan in others.items() if plan.tiling != default.tiling}
