"""The large matrix products outside the time loop, on cuBLAS.

Each writes through `out=`, which also keeps autocast from changing its type.
"""

import threading

import torch
from torch import Tensor

from .call import Call, Results
from .spec import CELLS

_matmul = torch.backends.cuda.matmul
_setting_lock = threading.RLock()


class precision:
    """Within it, float32 matmuls are exact or TF32 as asked.

    RNNs have a TF32 setting of their own, and PyTorch offers no way to pass one to a single matmul.
    """

    def __init__(self, dtype: torch.dtype, exact: bool) -> None:
        self.applies, self.exact = dtype == torch.float32, exact
        self.found: str | None = None

    def __enter__(self) -> None:
        _setting_lock.acquire()
        if self.applies and ((found := _matmul.fp32_precision) != "tf32") != self.exact:
            self.found, _matmul.fp32_precision = found, "ieee" if self.exact else "tf32"

    def __exit__(self, *error: object) -> None:
        if self.found is not None:
            _matmul.fp32_precision = self.found
        _setting_lock.release()


def _split(buffer: Tensor, parts: int) -> tuple[Tensor, ...]:
    """A matrix with a line for each row, for each direction or stage."""
    matrix = buffer.flatten(0, -2)
    return (matrix,) if parts == 1 else matrix.chunk(parts, 1)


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
    projected = x.new_empty(x.shape[0], len(call.weights) * call.weights[0].w_ih.shape[0])
    with precision(x.dtype, call.exact):
        for weights, out in zip(call.weights, _split(projected, len(call.weights)), strict=True):
            torch.mm(x, weights.w_ih.t(), out=out)
    return projected


def _from_saved_operands(call: Call, d_pre: Tensor, operands: Tensor, out: Tensor) -> None:
    cell, hidden = CELLS[call.cell], out.shape[1]
    for stage, operand in zip(cell.stages, _split(operands, len(cell.stages)), strict=True):
        start, end = stage.first_gate * hidden, (stage.first_gate + stage.gates - cell.splits_last_gate) * hidden
        torch.mm(d_pre[:, start:end].t(), operand, out=out[start:end])
        if cell.splits_last_gate:
            torch.mm(d_pre[:, -hidden:].t(), operand, out=out[end:])


def _from_output(call: Call, direction: int, d_pre: Tensor, y: Tensor | None, out: Tensor) -> None:
    """Each step's operand is the previous step's output, and the first step's is h0."""
    batch, pairs = call.batch, []
    if y is not None and call.steps > 1:
        y = _split(y, len(call.weights))[direction]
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
    d_slots = d_gates = _split(d_pre, directions)
    if CELLS[call.cell].splits_last_gate:
        d_gates = tuple(each[:, : call.weights[0].w_ih.shape[0]] for each in d_slots)
    with precision(x.dtype, call.exact):
        if needs_x:
            dx = x.new_empty(*call.x.shape)
            pairs = [(each, weights.w_ih) for each, weights in zip(d_gates, call.weights, strict=True)]
            _sum_of_products(dx.flatten(0, -2), pairs)
        for direction, weights in enumerate(call.weights if needs_weights else ()):
            dw_ih, dw_hh = x.new_empty(*weights.w_ih.shape), x.new_empty(*weights.w_hh.shape)
            torch.mm(d_gates[direction].t(), x, out=dw_ih)
            if results.saved_operand is None:
                _from_output(call, direction, d_slots[direction], results.y, dw_hh)
            else:
                operands = _split(results.saved_operand, directions)[direction]
                _from_saved_operands(call, d_slots[direction], operands, dw_hh)
            matrices += [dw_ih, dw_hh]
    return dx, matrices
