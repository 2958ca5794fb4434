"""The Function that joins a layer's forward pass to its backward pass."""

from typing import Any

import torch
from torch import Tensor

from . import operators, passes
from .dispatch import KERNELS, REFERENCE, transforms_active
from .kernels.call import Call, Downstream, Needs, Results, Upstream
from .kernels.spec import CELLS

_PLAIN = {Tensor, torch.nn.Parameter}


def _is_observed(tensors: list[Tensor]) -> bool:
    """Whether a compiler, a mode or a tensor subclass wants to see operators. Otherwise dispatch is only a cost."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return not _PLAIN.issuperset(map(type, tensors))


def _forward(path: str, call: Call, save: bool, observed: bool) -> Results:
    if not observed:
        return passes.forward(path, call, save)
    with torch._C._AutoDispatchBelowAutograd():
        return operators.forward(path, call, save)


def _weight_gradients(call: Call, downstream: Downstream) -> list[Tensor | None]:
    """In the order of the flattened weights."""
    cell, directions = CELLS[call.cell], len(call.weights)
    vectors: list[Tensor | None] = [None] * (3 * directions)
    if downstream.vectors is not None:
        sizes = [count * call.hidden for count in (cell.gates, cell.gates, cell.peepholes)]
        vectors = list(downstream.vectors.split_with_sizes(sizes * directions))
    gradients: list[Tensor | None] = []
    for d, weights in enumerate(call.weights):
        found = (*downstream.matrices[2 * d : 2 * d + 2], *vectors[3 * d : 3 * d + 2], None, vectors[3 * d + 2])
        gradients += [None if tensor is None else gradient for tensor, gradient in zip(weights, found, strict=True)]
    return gradients


class Layer(torch.autograd.Function):
    """Takes (path, save, observed, cell, exact, trace), then x, h0, c0, the three of `Sequences` and the weights.

    The style with `ctx` in `forward` is on purpose: `setup_context` costs five times as much for each call.
    """

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        path, save, observed = options[:3]
        results = _forward(path, operators.unflatten_call(*options[3:], *tensors[:6], tensors[6:]), save, observed)
        ctx.options = options
        reads_y = results.saved_pre is not None and results.saved_operand is None
        ctx.save_for_backward(results.y if reads_y else None, *results[-3:], *tensors)
        ctx.mark_non_differentiable(*[each for each in (results.gates, *results[-3:]) if each is not None])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (path, _, observed), (y, *saved), wanted = ctx.options[:3], ctx.saved_tensors, ctx.needs_input_grad
        call = operators.unflatten_call(*ctx.options[3:], *saved[3:9], saved[9:])
        results = Results(y, call.x, None, None, None, *saved[:3])  # h_n is not read
        upstream = Upstream(given[0], given[1], given[2], given[4])
        needs = Needs(wanted[1], wanted[2], wanted[3], any(wanted[7:]))
        present = [each for each in upstream if each is not None]
        if not present:
            return (None,) * len(wanted)
        batched = any(map(torch._C._functorch.is_legacy_batchedtensor, present))  # is_grads_batched=True
        if torch.is_grad_enabled() or batched or transforms_active():
            downstream = passes.recompute_backward(REFERENCE, call, upstream, needs)
        elif observed or _is_observed(present):
            downstream = operators.backward(path, call, results, upstream, needs)
        else:
            downstream = passes.backward(path, call, results, upstream, needs)
        weights = _weight_gradients(call, downstream) if needs.weights else [None] * len(wanted[7:])
        return None, *downstream[:3], None, None, None, *weights


def _apply(path: str, call: Call, save: bool, observed: bool) -> Results:
    tensors = (call.x, call.h0, call.c0, *call.sequences, *sum(call.weights, ()))
    return Results(*Layer.apply((path, save, observed, *call[:3]), *tensors))


def _needs_gradients(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([each.requires_grad for each in tensors])


def _differentiable_operator(path: str, save: bool, *arguments: Any) -> list[Tensor]:
    call = operators.unflatten_call(*arguments)
    if transforms_active():  # on an exported program, which has no module left to choose the reference
        results = passes.forward(REFERENCE, call, False)
    elif _needs_gradients(call.differentiable()):
        results = _apply(path, call, save, True)
    else:
        results = _forward(path, call, save, True)
    return operators.fill_absent(results, call.x)


operators.library.impl("layer_forward", _differentiable_operator, "Autograd")


def layer(path: str, call: Call) -> Results:
    """One layer as a single node of the graph."""
    tensors = call.differentiable()
    differentiable = _needs_gradients(tensors)
    save = differentiable and path == KERNELS
    if _is_observed(tensors):
        return operators.forward(path, call, save)
    return _apply(path, call, save, False) if differentiable else passes.forward(path, call, False)
