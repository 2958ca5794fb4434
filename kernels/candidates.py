"""Other plans than a call's default, for `tune` and the sweep to time."""

from collections.abc import Iterator

from ..call import Signature
from . import plan as rules
from .plan import Plan, Resident


def _resident_variants(default: Resident, signature: Signature, batch: int) -> Iterator[tuple[str, Resident]]:
    """Each differs from the default in one decision."""
    if default.blocks == 1:
        yield "no prefetch", default._replace(ahead=0)
        for samples in (2, 4, 8):
            yield f"{samples} samples", default._replace(samples=samples)
        return
    for units in rules.fitting_units(signature.cell, signature.hidden):
        yield f"{units} units", rules.shared_tiling(signature.hidden, units, default.tiles)
    for tiles in (1, 2, 4):
        if tiles * default.samples < 2 * batch:
            yield f"{tiles} tiles", rules.shared_tiling(signature.hidden, default.units, tiles)
    if default.tiles > 1:
        yield "late read" if default.early else "early read", default._replace(early=not default.early)


def candidate_plans(signature: Signature, batch: int, sms: int) -> dict[str, Plan]:
    """By name, with "default" first."""
    default = rules.make_plan(signature, batch, sms)
    plans: dict[str, Plan | None] = {"default": default}
    if isinstance(default.tiling, Resident):
        for name, tiling in _resident_variants(default.tiling, signature, batch):
            plans[name] = rules.resident_plan(
                tiling._replace(directions_in_turn=default.tiling.directions_in_turn), batch, default.grid[1], sms
            )
    if default.family != "resident" or signature.hidden > 512:
        for each in rules.streamed_tilings(signature, sms):
            plans[f"streamed, {each.units} units"] = rules.streamed_plan(each, signature, batch, "")
    return {name: plan for name, plan in plans.items() if plan and (plan is default or plan.tiling != default.tiling)}
