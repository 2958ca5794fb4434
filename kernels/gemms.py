"""The large matrix products outside the time loop, on cuBLAS.

Each writes through `out=`, which also keeps autocast from changing its type.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from .call import Call, Results
from .spec import CELLS

_setting_lock = threading.RLock()


@contextmanager
def _float32_precision(exact: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    with _setting_lock:
        found = matmul.fp32_precision
        if (found != "tf32") == exact:
            yield
            return
        matmul.fp32_precision = "ieee" if exact else "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = found


def precision(dtype: torch.dtype, exact: bool) -> AbstractContextManager[None]:
    """RNNs have a TF32 setting of their own, and PyTorch offers no way to pass one to a single matmul."""
    return _float32_precision(exact) if dtype == torch.float32 else nullcontext()


def _by_direction(buffer: Tensor, directions: int) -> tuple[Tensor, ...]:
    matrix = buffer.flatten(0, -2)
    return (matrix,) if directions == 1 else matrix.chunk(2, 1)


def _sum_of_products(out: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    if not pairs:
        return out.zero_()
    torch.mm(*pairs[0], out=out)
    for left, right in pairs[1:]:
        out.addmm_(left, right)
    return out


def project(call: Call) -> Tensor:
    """x @ W_ih^T for every row and direction. The kernels add the biases."""
    x = call.x.flatten(0, -2)
    projected = x.new_empty((x.shape[0], len(call.weights) * call.weights[0].w_ih.shape[0]))
    with precision(x.dtype, call.exact):
        for weights, out in zip(call.weights, _by_direction(projected, len(call.weights)), strict=True):
            torch.mm(x, weights.w_ih.t(), out=out)
    return projected


def _from_saved_operands(call: Call, d_pre: Tensor, operands: Tensor, out: Tensor) -> None:
    cell, hidden = CELLS[call.cell], out.shape[1]
    for stage, operand in zip(cell.stages, operands.split(hidden, 1), strict=True):
        start, end = stage.first_gate * hidden, (stage.first_gate + stage.gates - cell.splits_last_gate) * hidden
        torch.mm(d_pre[:, start:end].t(), operand, out=out[start:end])
        if cell.splits_last_gate:
            torch.mm(d_pre[:, -hidden:].t(), operand, out=out[end:])


def _from_output(call: Call, direction: int, d_pre: Tensor, y: Tensor | None, out: Tensor) -> None:
    """Each step's operand is the previous step's output, and the first step's is h0."""
    steps, batch = call.sizes()
    pairs = []
    if y is not None and steps > 1:
        y = _by_direction(y, len(call.weights))[direction]
        pairs.append((d_pre[:-batch].t(), y[batch:]) if direction else (d_pre[batch:].t(), y[:-batch]))
    if call.h0 is not None:
        first = d_pre[-batch:] if direction else d_pre[:batch]
        pairs.append((first.t(), call.h0 if call.is_cell_step else call.h0[direction]))
    _sum_of_products(out, pairs)


def gradients(
    call: Call, results: Results, d_pre: Tensor, needs_x: bool, needs_weights: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """The gradient of x, and those of W_ih and W_hh for each direction in turn."""
    x, directions, dx, matrices = call.x.flatten(0, -2), len(call.weights), None, []
    d_slots = d_gates = _by_direction(d_pre, directions)
    if CELLS[call.cell].splits_last_gate:
        d_gates = tuple(each[:, : call.weights[0].w_ih.shape[0]] for each in d_slots)
    with precision(x.dtype, call.exact):
        if needs_x:
            dx = x.new_empty(call.x.shape)
            pairs = [(each, weights.w_ih) for each, weights in zip(d_gates, call.weights, strict=True)]
            _sum_of_products(dx.flatten(0, -2), pairs)
        for direction, weights in enumerate(call.weights if needs_weights else ()):
            dw_ih, dw_hh = x.new_empty(weights.w_ih.shape), x.new_empty(weights.w_hh.shape)
            torch.mm(d_gates[direction].t(), x, out=dw_ih)
            if results.saved_operand is None:
                _from_output(call, direction, d_slots[direction], results.y, dw_hh)
            else:
                operands = _by_direction(results.saved_operand, directions)[direction]
                _from_saved_operands(call, d_slots[direction], operands, dw_hh)
            matrices += [dw_ih, dw_hh]
    return dx, matrices
