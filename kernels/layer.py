"""One layer on the kernels: the way in for the rest of the package. Every tensor must be contiguous."""



import torch


from . import device, gemms
from .arguments import Gradients
from .call import Call, Downstream, Needs, Results, Upstream, allocate_results
from .launchers import run_backward, run_forward
from .plan import Plan, make_plan
from .spec import CELLS


def plan_for(call: Call) -> Plan:
    (steps, batch), hidden = call.sizes(), call.weights[0].w_hh.shape[1]
    sms = device.multiprocessors(call.x.device)
    return make_plan(call.cell, hidden, batch, len(call.weights), steps == 1, call.exact, sms)


def forward(call: Call, save: bool) -> Results:
    results = allocate_results(call, save)
    if call.x.numel():
        with device.current(call.x.device):
            run_forward(call, plan_for(call), results)
    return results


def backward(call: Call, results: Results, upstream: Upstream, needs: Needs) -> Downstream:
    cell, x, plan = CELLS[call.cell], call.x, plan_for(call)
    directions, hidden = len(call.weights), call.weights[0].w_hh.shape[1]
    d_pre = x.new_empty((*x.shape[:-1], directions * cell.slots * hidden))
    dh0 = torch.empty_like(call.h0) if needs.h0 and call.h0 is not None else None
    dc0 = torch.empty_like(call.c0) if needs.c0 and call.c0 is not None else None
    vectors = None
    if needs.weights and (call.weights[0].b_ih is not None or cell.peepholes):
        allocate = x.new_empty if plan.family == "resident" else x.new_zeros  # steps add to it
        vectors = allocate((call.sizes()[1], directions * cell.vectors * hidden), dtype=torch.float32)
    if x.numel():
        with device.current(x.device):
            gradients = Gradients(upstream.y, upstream.cells, d_pre, vectors)
            run_backward(call, plan, results, (upstream.h_n, upstream.c_n), (dh0, dc0), gradients)
    dx, matrices = gemms.gradients(call, results, d_pre, needs.x, needs.weights)
    return Downstream(dx, dh0, dc0, None if vectors is None else vectors.sum(0).to(x.dtype), matrices)
