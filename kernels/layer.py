"""One layer on the kernels: the way in for the rest of the package."""

import torch
from torch import Tensor

from . import device, gemms
from .arguments import Gradients, Sequences
from .call import Call, Downstream, Needs, Results, Upstream, allocate_results, map_present
from .launchers import run_backward, run_forward
from .plan import Resident
from .spec import CELLS


def _contiguous(call: Call) -> Call:
    if all(map(Tensor.is_contiguous, call.differentiable())) and call.sequences.lengths is call.sequences.reset is None:
        return call
    return call.map(Tensor.contiguous)._replace(sequences=Sequences(*map_present(Tensor.contiguous, call.sequences)))


def forward(call: Call, save: bool) -> Results:
    call = _contiguous(call)
    results = allocate_results(call, save)
    if call.batch:
        with device.current(call.x):
            run_forward(call, device.plan_for(call), results)
    return results


def backward(call: Call, results: Results, upstream: Upstream, needs: Needs) -> Downstream:
    call, results = _contiguous(call), Results(*map_present(Tensor.contiguous, results))
    dy, dh_n, dc_n, d_cells = map_present(Tensor.contiguous, upstream)
    cell, x, plan, width = CELLS[call.cell], call.x, device.plan_for(call), len(call.weights) * call.hidden
    d_pre = x.new_empty(*x.shape[:-1], cell.slots * width)
    dh0 = torch.empty_like(call.h0) if needs.h0 and call.h0 is not None else None
    dc0 = torch.empty_like(call.c0) if needs.c0 and call.c0 is not None else None
    vectors = None
    if needs.weights and call.has_vectors:
        rows = plan.groups * plan.tiling.samples if isinstance(plan.tiling, Resident) and call.batch else call.batch
        vectors = x.new_empty(rows, cell.vectors * width, dtype=torch.float32)
    if call.batch:
        with device.current(x):
            run_backward(call, plan, results, (dh_n, dc_n), (dh0, dc0), Gradients(dy, d_cells, d_pre, vectors))
    dx, matrices = gemms.gradients(call, results, d_pre, needs.x, needs.weights)
    if vectors is not None:
        vectors = vectors.sum(0) if x.dtype == torch.float32 else vectors.sum(0).to(x.dtype)
    return Downstream(dx, dh0, dc0, vectors, matrices)
