"""`proj_size` on the kernels of a plain LSTM.

With m = o * tanh(c) and h = W_hr m, the recurrent term W_hh h is (W_hh W_hr) m. So the time loop runs on m with that
product for its weights, and the projection is one large matmul afterwards. h0 is no projection of anything: it enters
as extra input features, which are zero but at each sequence's first step.
"""

from typing import Any

import torch
from torch import Tensor

from . import autograd
from .kernels.call import Call, Results, Weights, make_call
from .kernels.gemms import precision


def _product(left: Tensor, right: Tensor, exact: bool) -> Tensor:
    with precision(left.dtype, exact):
        return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.exact = inputs[2]


def _product_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right = ctx.saved_tensors
    return _matmul(gradient, right.t(), ctx.exact), _matmul(left.t(), gradient, ctx.exact), None


# An operator, so that both passes follow the RNN's TF32 setting, under torch.compile too.
_matmul = torch.library.custom_op("lstm_triton::matmul", _product, mutates_args=())
_matmul.register_fake(lambda left, right, exact: left.new_empty(left.shape[0], right.shape[1]))
_matmul.register_autograd(_product_gradients, setup_context=_keep_operands)


def _initial_features(call: Call, direction: int, h0: Tensor) -> Tensor:
    (lengths, offsets, reset), steps, batch, x = call.sequences, call.steps, call.batch, call.x
    sample = torch.arange(batch, device=x.device)
    lengths = torch.full_like(sample, steps) if lengths is None else lengths.clamp(0, steps)
    first = (lengths - 1).clamp(min=0) * direction
    used = lengths > 0 if reset is None else (lengths > 0) & ~reset[0]
    rows = sample + (first * batch if offsets is None else offsets[first])
    features = x.new_zeros(x.shape[:-1].numel(), h0.shape[1]).index_copy(0, rows, torch.where(used[:, None], h0, 0))
    return features.view(*x.shape[:-1], h0.shape[1])


def layer(path: str, call: Call) -> Results:
    x, h0, directions = call.x, call.h0, range(len(call.weights))
    projections = [each.w_hr for each in call.weights if each.w_hr is not None]
    if h0 is not None:
        x = torch.cat([x, *[_initial_features(call, d, h0[d]) for d in directions]], -1)
    folded = []
    for d, w in enumerate(call.weights):
        w_ih = w.w_ih
        if h0 is not None:
            w_ih = torch.cat([w_ih, *[w.w_hh if other == d else torch.zeros_like(w.w_hh) for other in directions]], 1)
        folded.append(Weights(w_ih, _matmul(w.w_hh, projections[d], call.exact), w.b_ih, w.b_hh, None, w.peephole))
    results = autograd.layer(
        path, make_call(call.cell, call.exact, call.trace, x, None, call.c0, call.sequences, folded)
    )
    assert results.y is not None
    m = results.y.flatten(0, -2).chunk(len(directions), 1)
    y = torch.cat([_matmul(m[d], projections[d].t(), call.exact) for d in directions], 1)
    h_n = torch.stack([_matmul(results.h_n[d], projections[d].t(), call.exact) for d in directions])
    if h0 is not None and call.sequences.lengths is not None:
        h_n = torch.where(call.sequences.lengths[:, None] > 0, h_n, h0)
    return Results(y.view(*x.shape[:-1], y.shape[1]), h_n, results.c_n, results.gates, results.cells)
