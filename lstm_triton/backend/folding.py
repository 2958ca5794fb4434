"""`proj_size` on the resident kernels of a layer without it.

With m for the cell's output and h = W_hr m, the recurrent term W_hh h is (W_hh W_hr) m. So the time loop runs on m with
that product for its weights, and the projection is one large matmul afterwards. h0 is no projection of anything: it
enters as extra input features, which are zero but at each sequence's first step.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..call import Call, KernelError, Result
from ..kernels import device as kernel_device
from ..kernels.addresses import dense
from ..kernels.plan import CHUNK, WIDEST
from ..kernels.products import cublas
from .reference import within


def suits(hidden: int, width: int) -> bool:
    """Whether the folded layer can be resident, and its step takes not much more arithmetic."""
    return hidden <= WIDEST and (hidden <= CHUNK or hidden <= 4 * width)


def pays(hidden: int, rows: int) -> bool:
    """Whether the fold takes less arithmetic and memory than the sequence itself."""
    return rows >= hidden


def product_on_cublas(left: Tensor, right: Tensor, exact: bool) -> Tensor:
    left, right = (dense(each) if each.is_contiguous() else dense(each.t()).t() for each in (left, right))
    out = left.new_empty(left.shape[0], right.shape[1])
    with kernel_device.on(left.device):
        cublas.multiply(out, left, right, exact)
    return out


def _product(left: Tensor, right: Tensor, exact: bool) -> Tensor:
    if left.dtype == torch.float32 and kernel_device.is_supported_gpu(left.device):
        with suppress(KernelError):  # torch.mm differs only in whose TF32 setting it follows
            return product_on_cublas(left, right, exact)
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))  # `out` keeps autocast away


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
    sequences, steps, batch, x = call.sequences, call.steps, call.batch, call.x
    sample = torch.arange(batch, device=x.device)
    lengths = torch.full_like(sample, steps) if sequences.lengths is None else sequences.lengths.clamp(0, steps)
    first = (lengths - 1).clamp(min=0) * direction
    used = lengths > 0 if sequences.reset is None else (lengths > 0) & ~sequences.reset[0]
    rows = sample + (first * batch if sequences.offsets is None else sequences.offsets[first])
    h0 = torch.where(used[:, None], h0 if sequences.order is None else h0[sequences.order], 0).to(x.dtype)
    return x.new_zeros(x.shape[:-1].numel(), h0.shape[1]).index_copy(0, rows, h0).view(*x.shape[:-1], h0.shape[1])


def _folded(call: Call) -> Call:
    s, x, states, weights = call.signature, call.x, call.states, []
    if states:
        x = torch.cat([x, *[_initial_features(call, d, states[0][d]) for d in range(s.directions)]], -1)
        states = [states[0].new_zeros(s.directions, call.batch, s.hidden), *states[1:]]
    inner = s._replace(features=x.shape[-1], width=s.hidden, projected=False, folded=False, vetted=False)
    for d, w in enumerate(call.named_weights()):
        from_h0 = [w.w_hh if other == d else torch.zeros_like(w.w_hh) for other in range(s.directions) if states]
        w = w._replace(
            w_ih=torch.cat([w.w_ih, *from_h0], 1) if states else w.w_ih, w_hh=_matmul(w.w_hh, w.w_hr, s.exact)
        )
        weights += [getattr(w, name) for name in inner.weight_names]
    return call._replace(signature=inner, x=x, states=states, weights=weights)


def run_layer(run_plain: Callable[[Call], Result], call: Call) -> Result:
    s, lengths, inner = call.signature, call.sequences.lengths, run_plain(_folded(call))
    assert inner.y is not None

    def project(parts: Any) -> list[Tensor]:
        pairs = zip(parts, call.named_weights(), strict=True)
        return [_matmul(m, w.w_hr.to(m.dtype).t(), s.exact) for m, w in pairs]

    y = torch.cat(project(inner.y.flatten(0, -2).chunk(s.directions, 1)), 1).unflatten(0, call.x.shape[:-1])
    h_n = torch.stack(project(inner.states[0].unbind()))
    if lengths is not None and not s.packed:
        y = torch.where(within(lengths, call.steps), y, 0)  # the gradient at padding may hold NaN
        h_n = torch.where(lengths[:, None] > 0, h_n, call.states[0] if call.states else 0)
    return Result(y, [h_n, *inner.states[1:]], [each._replace(y=y) for each in inner.traces])
