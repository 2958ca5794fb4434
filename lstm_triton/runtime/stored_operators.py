"""The operators that exported programs of format 1 hold, expressed through today's. Nothing new is exported with them.

Each is one layer. `weights` has the six fields of `Weights` for each direction. An absent result is an empty vector.
"""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, Needs, Upstream
from ..definitions import CELLS
from ..definitions.cell import Weights
from . import operators, settings
from .routing import available_route

_CALL = (
    "str cell, bool exact, bool trace, Tensor x, Tensor? h0, Tensor? c0, "
    "Tensor? lengths, Tensor? offsets, Tensor? reset, Tensor?[] weights"
)


def _migrate(save: bool, cell: str, exact: bool, trace: bool, x: Tensor, *tensors: Any) -> Call:
    h0, c0, lengths, offsets, reset, slots = tensors
    weights, directions = [each for each in slots if each is not None], len(slots) // len(Weights._fields)
    if h0 is None and c0 is not None:  # as a projected layer has it
        h0 = torch.zeros_like(c0)
    states = [each for each in (h0, c0) if each is not None]
    options = cell, directions, len(weights) // directions, False, x.dim() == 2 and offsets is None
    rest = x, states, weights, lengths, offsets, None, reset
    return operators.unflatten(save, settings.backend, *options, None, exact, trace, *rest)


def _forward(path: str, save: bool, *arguments: Any) -> list[Tensor]:
    """y, h_n, c_n, the gates, every c, and three saved tensors that only `layer_backward` read."""
    call = _migrate(torch.is_grad_enabled(), *arguments)
    on_kernels = not available_route(call.signature).reason
    result = operators.run(call, save=on_kernels and call.signature.differentiable)
    gates, _, cells = result.traces[0] if result.traces else (None, None, None)
    found = [result.y, *[*result.states, None][:2], gates, cells, None, None, None]
    return [call.x.new_empty(0) if each is None else each for each in found]


def _backward(path: str, results: Any, upstream: Any, needs: list[bool], *arguments: Any) -> list[Tensor]:
    """dx, dh0, dc0, all the vectors' gradients end to end, then those of W_ih and W_hh for each direction."""
    call, (dy, dh_n, dc_n, d_cells) = _migrate(True, *arguments), upstream
    cell = CELLS[arguments[0]]
    found = operators.backward(
        call, None, (), Upstream(dy, (dh_n, dc_n)[: cell.states], d_cells), Needs(True, True, True)
    )
    d_weights = call._replace(weights=found.weights).named_weights()  # type: ignore[arg-type]
    no_bias = call.x.new_zeros(cell.gates * call.signature.hidden)
    parts = [(no_bias, no_bias, d.peephole) if d.b_ih is None else (d.b_ih, d.b_hh, d.peephole) for d in d_weights]
    vectors = torch.cat([each for part in parts for each in part if each is not None])
    singles = [found.x, *[*found.states, None, None][:2], vectors if call.signature.bias or cell.peepholes else None]
    wanted = [
        each if needed and each is not None else call.x.new_empty(0)
        for each, needed in zip(singles, needs, strict=True)
    ]
    return wanted + [each for d in d_weights for each in (d.w_ih, d.w_hh) if needs[3]]


operators.library.define(f"layer_forward(str path, bool save, {_CALL}) -> Tensor[]")
operators.library.define(
    f"layer_backward(str path, Tensor?[] results, Tensor?[] upstream, bool[] needs, {_CALL}) -> Tensor[]"
)
operators.library.impl("layer_forward", _forward, "CompositeImplicitAutograd")
operators.library.impl("layer_backward", _backward, "CompositeImplicitAutograd")
