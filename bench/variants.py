"""Other plans than a row's default, and how to force one. The part of the sweep that knows the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from lstm_triton import use_backend
from lstm_triton.backend import fused
from lstm_triton.call import Signature
from lstm_triton.explanation import prepare_call
from lstm_triton.kernels import device as kernel_device
from lstm_triton.kernels import plan as rules
from lstm_triton.kernels.plan import Plan, Resident
from lstm_triton.measure.contenders import OURS, contenders
from lstm_triton.measure.workload import Workload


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


def candidates(w: Workload, device: torch.device) -> dict[str, Plan]:
    ours, sms = contenders(w, device)[OURS], kernel_device.multiprocessors(device)
    with use_backend("triton"):
        signature = prepare_call(ours.module, *ours.args, **ours.kwargs)[1].signature
    default = kernel_device.plan_for(signature, w.batch)
    plans: dict[str, Plan | None] = {"default": default}
    if isinstance(default.tiling, Resident):
        for name, tiling in _resident_variants(default.tiling, signature, w.batch):
            plans[name] = rules.resident_plan(
                tiling._replace(directions_in_turn=default.tiling.directions_in_turn), w.batch, default.grid[1], sms
            )
    if default.family != "resident" or w.hidden > 512:
        for each in rules.streamed_tilings(signature, sms):
            plans[f"streamed, {each.units} units"] = rules.streamed_plan(each, signature, w.batch, "")
    return {name: plan for name, plan in plans.items() if plan and (plan is default or plan.tiling != default.tiling)}


@contextmanager
def forced(plan: Plan) -> Iterator[None]:
    fused.forget()
    try:
        with use_backend("triton"), mock.patch.object(kernel_device, "plan_for", lambda signature, batch: plan):
            yield
    finally:
        fused.forget()
