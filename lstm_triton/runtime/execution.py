"""The function that runs calls of one signature on their route."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..backend import folding, fused
from ..backend.layers import layer_by_layer
from ..call import Call, Downstream, Needs, Result, Signature, Upstream
from ..torch_internals import dispatch_modes
from . import autograd, operators, passes
from .routing import PLAIN_TYPES, Route

Runner = Callable[[Call], Result]


def make_runner(route: Route, signature: Signature) -> Runner:
    s = signature
    if route.backend is not fused and not route.opaque:
        return route.backend.run
    if route.opaque:
        run: Runner = partial(_through_operator, s.differentiable and route.backend is fused)
    else:
        run = _as_one_node if s.differentiable else fused.run
    if route.backend is fused and s.folded:
        return partial(layer_by_layer, partial(folding.run_layer, run))
    return partial(layer_by_layer, run) if s.trace else run  # a trace is a single layer's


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
