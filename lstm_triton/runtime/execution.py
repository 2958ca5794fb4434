"""The function that runs calls of one signature on their route."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..backend import Backend, folding, fused, reference
from ..backend.layers import layer_by_layer
from ..call import Call, Downstream, Needs, Result, Signature, Upstream
from ..torch_internals import dispatch_modes
from . import autograd, operators, passes
from .routing import PLAIN_TYPES, Route

Runner = Callable[[Call], Result]


def make_runner(route: Route, signature: Signature, is_eager: bool) -> Runner:
    s = signature
    run: Runner
    if route.opaque:
        run = partial(_through_operator, s.differentiable and route.backend is fused)
    elif route.backend is fused:
        run = _as_one_node if s.differentiable else fused.run
    elif is_eager and s.differentiable and _widens_weights(route.backend, s):
        run = partial(_without_keeping_copies, route.backend)
    else:
        return route.backend.run
    if route.backend is fused and s.folded:
        return partial(layer_by_layer, partial(folding.run_layer, run))
    return partial(layer_by_layer, run) if s.trace else run  # a trace is a single layer's


def _widens_weights(backend: Backend, signature: Signature) -> bool:
    """The reference always works in float32, and PyTorch's operator does under autocast."""
    return signature.weight_dtype.itemsize == 2 and (backend is reference or signature.state_dtype != signature.dtype)


def _without_keeping_copies(backend: Backend, call: Call) -> Result:
    """A loop of short calls would keep a float32 copy of the weights for each, so their backward runs forward again."""
    if call.dropout or call.packing is not None or call.steps * call.batch >= call.signature.hidden:
        return backend.run(call)
    return autograd.apply(call, lambda call: (backend.run(call), ()), partial(passes.backward, on_kernels=False))


def _through_operator(save: bool, call: Call) -> Result:
    """Dropout stays outside it: an operator must not draw random numbers behind a compiler's back."""
    run = partial(operators.run, save=save)
    return layer_by_layer(run, call) if call.dropout else run(call)


def _as_one_node(call: Call) -> Result:
    return autograd.apply(call, fused.forward, _eager_backward)


def _eager_backward(call: Call, y: Tensor | None, kept: autograd.Kept, upstream: Upstream, needs: Needs) -> Downstream:
    """A mode, a compiler or a subclass may have come in since the forward pass, and then it must see an operator."""
    given = (upstream.y, upstream.other_states, *upstream.states)
    if torch.compiler.is_compiling() or dispatch_modes() or not PLAIN_TYPES.issuperset(map(type, given)):
        return operators.backward(call, y, kept, upstream, needs)
    return passes.backward(call, y, kept, upstream, needs, True)
