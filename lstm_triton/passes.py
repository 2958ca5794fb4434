"""A layer's forward and backward passes below autograd, on any path."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from . import aten, reference
from .dispatch import KERNELS, REFERENCE
from .kernels.call import Call, Downstream, Needs, Results, Upstream
from .kernels.spec import CELLS


@cache
def _kernels() -> Any:
    """Not imported with the package, which works without Triton."""
    from .kernels import layer

    return layer


def forward(path: str, call: Call, save: bool) -> Results:
    if path == KERNELS:
        results: Results = _kernels().forward(call, save)
        return results
    stock = path != REFERENCE and aten.expresses(call.cell, call.sequences.lengths, call.sequences.reset, call.trace)
    with torch.autocast(call.x.device.type, enabled=False):
        return aten.layer(call) if stock else reference.layer(call)


def backward(path: str, call: Call, results: Results, upstream: Upstream, needs: Needs) -> Downstream:
    if results.saved_pre is not None:
        downstream: Downstream = _kernels().backward(call, results, upstream, needs)
        return downstream
    with (  # inside an operator, autograd is switched off
        torch.no_grad(),
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        return recompute_backward(REFERENCE if path == KERNELS else path, call.map(Tensor.detach), upstream, needs)


def _alias(tensor: Tensor) -> Tensor:
    """Without a fresh node, a state carried from an earlier call would add that call's gradients to this one's."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def recompute_backward(path: str, call: Call, upstream: Upstream, needs: Needs) -> Downstream:
    """Run the forward pass again in PyTorch and differentiate that. In grad mode the result is differentiable too."""
    create_graph, cell = torch.is_grad_enabled(), CELLS[call.cell]
    with torch.enable_grad():
        call = call.map(_alias)
        results = forward(path, call, False)
    pairs = zip((results.y, results.h_n, results.c_n, results.cells), upstream, strict=True)
    given = [(output, gradient) for output, gradient in pairs if output is not None and gradient is not None]
    inputs = call.differentiable()
    outputs, gradients = zip(*given, strict=True)
    found = torch.autograd.grad(outputs, inputs, gradients, create_graph=create_graph, materialize_grads=True)
    gradient_of = {id(tensor): gradient for tensor, gradient in zip(inputs, found, strict=True)}
    d = call.map(lambda tensor: gradient_of[id(tensor)])
    x, h0, c0 = (each if needed else None for each, needed in zip((d.x, d.h0, d.c0), needs, strict=False))
    if not needs.weights:
        return Downstream(x, h0, c0, None, [])
    vectors = None
    if call.has_vectors:
        blank = call.x.new_zeros(cell.gates * call.hidden)
        parts = [(*(blank if b is None else b for b in (w.b_ih, w.b_hh)), w.peephole) for w in d.weights]
        vectors = torch.cat([each for part in parts for each in part if each is not None])
    return Downstream(x, h0, c0, vectors, [each for w in d.weights for each in (w.w_ih, w.w_hh)])
