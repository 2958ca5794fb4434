"""A large call's products, as a list. Every buffer here is a matrix with a line for each row of the call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call import Signature
from ...definitions.cell import Weights
from ..buffers import output_is_operand
from .product import Matrix, Product, Term, Transposed, matrix


class Operands(NamedTuple):
    """What the gate gradients are multiplied with, for the gradients of W_hh and W_hr."""

    y: Tensor | None  # each step's operand is the output of the step before,
    initial: Tensor | None  # and the first step's is this, the whole stack's first state,
    saved: Tensor | None  # unless the time loop has saved them
    unprojected: Tensor | None
    d_projection: Tensor | None


def as_input_matrix(signature: Signature, x: Tensor) -> Matrix:
    """Cast and made time-major in a single copy, if it needs either. No such copy outlives the call."""
    if x.dtype != signature.dtype or not x.is_contiguous():
        x = torch.empty(x.shape, dtype=signature.dtype, device=x.device).copy_(x)
    return matrix(x, signature.features)


def projections(signature: Signature, rows: int, x: Tensor, w_ih: Sequence[Tensor], projected: Tensor) -> list[Product]:
    s, size, left = signature, signature.cell.gates * signature.hidden, as_input_matrix(signature, x)
    outs = [matrix(projected, s.directions * size, direction * size) for direction in range(s.directions)]
    terms = [Term(left, matrix(w.to(s.dtype), s.features), s.features) for w in w_ih]
    return [Product(out, rows, size, Transposed.RIGHT, [term]) for out, term in zip(outs, terms, strict=True)]


def _gate_gradients(signature: Signature, d_pre: Tensor, direction: int, slot: int = 0, row: int = 0) -> Matrix:
    s = signature
    stride = s.directions * s.cell.slots * s.hidden
    return matrix(d_pre, stride, row * stride + (direction * s.cell.slots + slot) * s.hidden)


def input_gradient(signature: Signature, rows: int, d_pre: Tensor, w_ih: Sequence[Tensor], dx: Tensor) -> Product:
    s, size = signature, signature.cell.gates * signature.hidden
    terms = [
        Term(_gate_gradients(s, d_pre, direction), matrix(w.to(s.dtype), s.features), size)
        for direction, w in enumerate(w_ih)
    ]
    return Product(matrix(dx, s.features), rows, s.features, Transposed.NEITHER, terms)


def _weight_gradient(out: Tensor, first_row: int, height: int, width: int, terms: list[Term]) -> Product:
    return Product(matrix(out, width, first_row * width), height, width, Transposed.LEFT, terms)


def _recurrent_from_saved(
    s: Signature, rows: int, d_pre: Tensor, saved: Any, direction: int, out: Tensor
) -> list[Product]:
    """A product for each stage, and one more for a last gate whose recurrent part has a slot of its own."""
    found, gate, stages = [], 0, len(s.cell.stages)
    for index, stage in enumerate(s.cell.stages):
        operand = matrix(saved, s.directions * stages * s.width, (direction * stages + index) * s.width)
        pieces = [(gate, gate, stage.gates - s.cell.splits_last_gate)]
        pieces += [(s.cell.gates - 1, s.cell.slots - 1, 1)] * s.cell.splits_last_gate
        for first_gate, slot, gates in pieces:
            term = Term(_gate_gradients(s, d_pre, direction, slot), operand, rows)
            found.append(_weight_gradient(out, first_gate * s.hidden, gates * s.hidden, s.width, [term]))
        gate += stage.gates
    return found


def _recurrent_from_output(
    s: Signature, rows: int, batch: int, d_pre: Tensor, operands: Operands, layer: int, reverse: int, out: Tensor
) -> Product:
    terms, stride = [], s.directions * s.width
    if operands.y is not None and rows > batch:
        earlier = matrix(operands.y, stride, reverse * (batch * stride + s.width))
        terms.append(Term(_gate_gradients(s, d_pre, reverse, row=0 if reverse else batch), earlier, rows - batch))
    if operands.initial is not None:
        own = operands.initial.view(-1, batch, s.width)[layer * s.directions + reverse].to(s.dtype)
        terms.append(
            Term(_gate_gradients(s, d_pre, reverse, row=reverse * (rows - batch)), matrix(own, s.width), batch)
        )
    return _weight_gradient(out, 0, s.cell.gates * s.hidden, s.width, terms)


def weight_gradients(
    signature: Signature, layer: int, rows: int, batch: int, d_pre: Tensor, x: Matrix, operands: Operands, out: Weights
) -> list[Product]:
    """Each field of `out` has a tensor for each direction."""
    s, found = signature, []
    for direction in range(s.directions):
        term = Term(_gate_gradients(s, d_pre, direction), x, rows)
        found.append(_weight_gradient(out.w_ih[direction], 0, s.cell.gates * s.hidden, s.features, [term]))
        if output_is_operand(s):
            found.append(_recurrent_from_output(s, rows, batch, d_pre, operands, layer, direction, out.w_hh[direction]))
        else:
            found += _recurrent_from_saved(s, rows, d_pre, operands.saved, direction, out.w_hh[direction])
        if operands.d_projection is not None and operands.unprojected is not None:
            left = matrix(operands.d_projection, s.directions * s.width, direction * s.width)
            term = Term(left, matrix(operands.unprojected, s.directions * s.hidden, direction * s.hidden), rows)
            found.append(_weight_gradient(out.w_hr[direction], 0, s.width, s.hidden, [term]))
    return found
