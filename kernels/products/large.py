"""A large call's products, one by one on cuBLAS. Every buffer here is a matrix with a line for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...call import Signature
from ...definitions.cell import Weights
from .cublas import multiply


def _by_direction(buffer: Tensor, signature: Signature) -> tuple[Tensor, ...]:
    return buffer.flatten(0, -2).chunk(signature.directions, 1)


def _sum_of_products(signature: Signature, out: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Under autocast the operands are cast here, so no copy outlives the call."""
    dtype = signature.dtype
    if not pairs:
        out.zero_()
    elif out.dtype not in (dtype, torch.float32):
        _sum_of_products(signature, wide := torch.empty_like(out, dtype=torch.float32), *pairs)
        out.copy_(wide)
    else:
        for index, (left, right) in enumerate(pairs):
            multiply(out, left.to(dtype), right.to(dtype), signature.exact, add=index > 0)


def _input_matrix(signature: Signature, x: Tensor) -> Tensor:
    """Cast and made time-major in a single copy, if it needs either."""
    if x.dtype != signature.dtype or not x.is_contiguous():
        x = torch.empty(x.shape, dtype=signature.dtype, device=x.device).copy_(x)
    return x.flatten(0, -2)


def project_input(signature: Signature, x: Tensor, weights: Sequence[Weights], projected: Tensor) -> None:
    x = _input_matrix(signature, x)
    for w, out in zip(weights, _by_direction(projected, signature), strict=True):
        _sum_of_products(signature, out, (x, w.w_ih.t()))


def input_gradient(signature: Signature, d_pre: Tensor, weights: Sequence[Weights], dx: Tensor) -> None:
    size = signature.cell.gates * signature.hidden
    pairs = [(each[:, :size], w.w_ih) for each, w in zip(_by_direction(d_pre, signature), weights, strict=True)]
    _sum_of_products(signature, dx.flatten(0, -2), *pairs)


def input_weight_gradients(
    signature: Signature, d_pre: Tensor, x: Tensor, lengths: Tensor | None, d_weights: Sequence[Weights]
) -> None:
    if lengths is not None and not signature.packed:  # padding may hold NaN
        x = torch.where((torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None], x, 0)
    x, size = _input_matrix(signature, x), signature.cell.gates * signature.hidden
    for each, d in zip(_by_direction(d_pre, signature), d_weights, strict=True):
        _sum_of_products(signature, d.w_ih, (each[:, :size].t(), x))


def recurrent_gradients_from_operands(
    signature: Signature, d_pre: Tensor, operands: Tensor, d_weights: Sequence[Weights]
) -> None:
    s, cell = signature, signature.cell
    for d_slots, of_stages, d in zip(_by_direction(d_pre, s), _by_direction(operands, s), d_weights, strict=True):
        start = 0
        for stage, operand in zip(cell.stages, of_stages.chunk(len(cell.stages), 1), strict=True):
            end = start + (stage.gates - cell.splits_last_gate) * s.hidden
            _sum_of_products(s, d.w_hh[start:end], (d_slots[:, start:end].t(), operand))
            if cell.splits_last_gate:
                _sum_of_products(s, d.w_hh[end:], (d_slots[:, -s.hidden :].t(), operand))
            start = end


def recurrent_gradients_from_output(
    signature: Signature,
    d_pre: Tensor,
    y: Tensor | None,
    initial: Tensor | None,
    batch: int,
    d_weights: Sequence[Weights],
) -> None:
    """Each step's operand is the output of the step before, and the first step's is the initial state."""
    for reverse, (d_slots, d) in enumerate(zip(_by_direction(d_pre, signature), d_weights, strict=True)):
        pairs = []
        if y is not None:
            own = _by_direction(y, signature)[reverse]
            pairs.append((d_slots[:-batch].t(), own[batch:]) if reverse else (d_slots[batch:].t(), own[:-batch]))
        if initial is not None:
            pairs.append(((d_slots[-batch:] if reverse else d_slots[:batch]).t(), initial[reverse]))
        _sum_of_products(signature, d.w_hh, *pairs)


def projection_gradients(
    signature: Signature, d_projection: Tensor, unprojected: Tensor, d_weights: Sequence[Weights]
) -> None:
    parts = _by_direction(d_projection, signature), _by_direction(unprojected, signature), d_weights
    for left, right, d in zip(*parts, strict=True):
        _sum_of_products(signature, d.w_hr, (left.t(), right))
