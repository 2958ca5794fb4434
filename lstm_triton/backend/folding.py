"""`proj_size` on the resident kernels of a layer without it.

With m for the cell's output and h = W_hr m, the recurrent term W_hh h is (W_hh W_hr) m. So the time loop runs on m with
that product for its weights, and the projection is one large matmul afterwards. h0 is no projection of anything: it
enters as extra input features, which are zero but at each sequence's first step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Result
from ..kernels.plan import CHUNK, WIDEST
from .matmul import matmul
from .reference import within


def suits(hidden: int, width: int) -> bool:
    """Whether the folded layer can be resident, and its step takes not much more arithmetic."""
    return hidden <= WIDEST and (hidden <= CHUNK or hidden <= 4 * width)


def pays(hidden: int, rows: int) -> bool:
    """Whether the fold takes less arithmetic and memory than the sequence itself."""
    return rows >= hidden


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
            w_ih=torch.cat([w.w_ih, *from_h0], 1) if states else w.w_ih, w_hh=matmul(w.w_hh, w.w_hr, s.exact)
        )
        weights += [getattr(w, name) for name in inner.weight_names]
    return call._replace(signature=inner, x=x, states=states, weights=weights)


def run_layer(run_plain: Callable[[Call], Result], call: Call) -> Result:
    s, lengths, inner = call.signature, call.sequences.lengths, run_plain(_folded(call))
    assert inner.y is not None

    def project(parts: Any) -> list[Tensor]:
        pairs = zip(parts, call.named_weights(), strict=True)
        return [matmul(m, w.w_hr.to(m.dtype).t(), s.exact) for m, w in pairs]

    y = torch.cat(project(inner.y.flatten(0, -2).chunk(s.directions, 1)), 1).unflatten(0, call.x.shape[:-1])
    h_n = torch.stack(project(inner.states[0].unbind()))
    if lengths is not None and not s.packed:
        y = torch.where(within(lengths, call.steps), y, 0)  # the gradient at padding may hold NaN
        h_n = torch.where(lengths[:, None] > 0, h_n, call.states[0] if call.states else 0)
    return Result(y, [h_n, *inner.states[1:]], [each._replace(y=y) for each in inner.traces])
