"""Other plans than a row's default, and how to force one. The part of the sweep that knows the kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from lstm_triton import explain
from lstm_triton.kernels import device as kernel_device
from lstm_triton.kernels import plan as rules
from lstm_triton.kernels.plan import Plan, Resident
from lstm_triton.kernels.spec import CELLS
from lstm_triton.measure.contenders import OURS, contenders
from lstm_triton.measure.workload import Workload


def _resident_variants(default: Resident, w: Workload) -> Iterator[tuple[str, Resident]]:
    """Each differs from the default in one decision."""
    yield "no prefetch", default._replace(ahead=0)
    if default.blocks == 1:
        for samples in (2, 4, 8):
            yield f"{samples} samples", default._replace(samples=samples)
        yield "2 backward splits", default._replace(backward_splits=2)
        return
    half, cell = w.dtype != "float32", CELLS["rnn_tanh" if w.cell == "RNN" else w.cell.lower()]
    for units in rules.fitting_units(cell, w.hidden):
        yield f"{units} units", rules.shared_tiling(w.hidden, units, default.tiles, half)
    for tiles in (1, 2, 4):
        if tiles * default.samples < 2 * w.batch:
            yield f"{tiles} tiles", rules.shared_tiling(w.hidden, default.units, tiles, half)
    if default.tiles > 1:
        yield "late read" if default.early else "early read", default._replace(early=not default.early)
    if half:
        yield "float32 exchange" if default.packed else "packed exchange", default._replace(packed=not default.packed)


def candidates(w: Workload, device: torch.device) -> dict[str, Plan]:
    ours = contenders(w, device)[OURS]
    default, directions = explain(ours.module, *ours.args, **ours.kwargs).plan, 1 + w.bidirectional
    assert default is not None
    plans: dict[str, Plan | None] = {"default": default}
    if isinstance(default.tiling, Resident):
        for name, tiling in _resident_variants(default.tiling, w):
            plans[name] = rules.resident_plan(tiling, w.batch, default.grid[1], kernel_device.multiprocessors(device))
    if default.family == "stepwise" or w.hidden > 512:
        for each in rules.stepwise_tilings(w.is_cell and w.dtype == "float32"):
            plans[f"stepwise, {each.samples} samples"] = rules.stepwise_plan(each, w.hidden, w.batch, directions, "")
    return {name: plan for name, plan in plans.items() if plan and (plan is default or plan.tiling != default.tiling)}


def forced(plan: Plan) -> AbstractContextManager[Any]:
    return mock.patch.object(kernel_device, "plan_for", lambda call: plan)
