"""The backward pass below autograd: on the kernels if they can run it, and otherwise by running forward again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import Backend, aten, fused, reference
from ..backend.layers import layer_by_layer
from ..call import Call, Downstream, KernelError, Needs, Upstream
from ..kernels.buffers import between_layers
from ..torch_internals import autograd_inside_operator


def stand_in(call: Call) -> Backend:
    """The fastest way without the kernels. The user's `PackedSequence`, which PyTorch's operator needs, is gone."""
    s = call.signature
    return reference if s.backend == "reference" or s.packed or aten.obstacle(s) else aten


def backward(
    call: Call, y: Tensor | None, kept: Sequence[Tensor | None], upstream: Upstream, needs: Needs, on_kernels: bool
) -> Downstream:
    if on_kernels and fused.has_backward(call.signature):
        try:
            return fused.backward(call, y, kept, upstream, needs)
        except KernelError as error:
            fused.give_up(call.signature, error, only_backward=True)
    states, weights = ([each.detach() for each in group] for group in (call.states, call.weights))
    with torch.no_grad(), autograd_inside_operator():
        detached = call._replace(x=call.x.detach(), states=states, weights=weights)
        return recompute(stand_in(call), detached, kept, upstream, needs)


def _alias(tensor: Tensor) -> Tensor:
    """Without a fresh node, a state carried from an earlier call would add that call's gradients to this one's."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def recompute(
    backend: Backend, call: Call, kept: Sequence[Tensor | None], upstream: Upstream, needs: Needs
) -> Downstream:
    """Run the forward pass again in PyTorch and differentiate that. In grad mode the result is differentiable too."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x, states, weights = _alias(call.x), list(map(_alias, call.states)), list(map(_alias, call.weights))
        again = call._replace(
            signature=call.signature._replace(differentiable=True), x=x, states=states, weights=weights
        )
        result = layer_by_layer(backend.run, again, [each.mask for each in between_layers(kept)])
    other_states = result.traces[0].other_states if result.traces else None
    pairs = zip(
        (result.y, other_states, *result.states), (upstream.y, upstream.other_states, *upstream.states), strict=True
    )
    outputs, gradients = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
    inputs = (x, *states, *weights)
    dx, *found = torch.autograd.grad(outputs, inputs, gradients, create_graph=create_graph, materialize_grads=True)
    d_states = found[: len(states)] if needs.states else [None] * len(states)
    return Downstream(dx if needs.x else None, d_states, found[len(states) :] if needs.weights else [])
