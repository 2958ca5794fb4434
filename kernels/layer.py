"""One layer on the kernels: the way in for the rest of the package."""



from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


from . import device, gemms
from .arguments import Gradients, Sequences
from .call import Call, Downstream, Needs, Results, Upstream, allocate_results
from .launchers import run_backward, run_forward
from .plan import Resident
from .spec import CELLS


def _contiguous(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if each is None else each.contiguous() for each in tensors]


def _contiguous_call(call: Call) -> Call:
    return call.map(Tensor.contiguous)._replace(sequences=Sequences(*_contiguous(call.sequences)))


def forward(call: Call, save: bool) -> Results:
    call = _contiguous_call(call)
    results = allocate_results(call, save)
    if call.x.numel():
        with device.current(call.x.device):
            run_forward(call, device.plan_for(call), results)
    return results


def backward(call: Call, results: Results, upstream: Upstream, needs: Needs) -> Downstream:
    call, results, upstream = _contiguous_call(call), Results(*_contiguous(results)), Upstream(*_contiguous(upstream))
    cell, x, plan = CELLS[call.cell], call.x, device.plan_for(call)
    directions, hidden = len(call.weights), call.hidden
    d_pre = x.new_empty((*x.shape[:-1], directions * cell.slots * hidden))
    dh0 = torch.empty_like(call.h0) if needs.h0 and call.h0 is not None else None
    dc0 = torch.empty_like(call.c0) if needs.c0 and call.c0 is not None else None
    vectors = None
    if needs.weights and call.has_vectors:
        width = directions * cell.vectors * hidden
        if isinstance(plan.tiling, Resident) and x.numel():
            rows = plan.grid[0] // plan.tiling.blocks * plan.tiling.samples
            vectors = x.new_empty((rows, width), dtype=torch.float32)
        else:
            vectors = x.new_zeros((call.sizes()[1], width), dtype=torch.float32)  # each step adds to it
    if x.numel():
        with device.current(x.device):
            gradients = Gradients(upstream.y, upstream.cells, d_pre, vectors)
            run_backward(call, plan, results, (upstream.h_n, upstream.c_n), (dh0, dc0), gradients)
    dx, matrices = gemms.gradients(call, results, d_pre, needs.x, needs.weights)
    return Downstream(dx, dh0, dc0, None if vectors is None else vectors.sum(0).to(x.dtype), matrices)
