"""The lists of a large call's products. Every buffer here is a matrix with a line for each row of the call."""

from enum import IntEnum, auto

import torch

from ...call import Signature
from ..buffers import output_is_operand, reads_output
from .product import Given, Matrix, Product, Term, Transposed, matrix


class Forward(IntEnum):
    """The positions of what a call gives for `projections`."""

    ROWS = 0
    X = auto()
    PROJECTED = auto()
    W_IH = auto()  # and then the second direction's


class Backward(IntEnum):
    """Likewise for the gradients. The numbers of `OfDirection` follow."""

    ROWS = 0
    BATCH = auto()
    ROWS_BUT_A_STEP = auto()
    X = auto()
    DX = auto()
    D_PRE = auto()
    D_PRE_FROM_SECOND_STEP = auto()
    D_PRE_OF_LAST_STEP = auto()
    Y = auto()
    Y_FROM_SECOND_STEP = auto()
    OPERAND = auto()  # these two of `Saved`
    UNPROJECTED = auto()
    D_PROJECTION = auto()


class OfDirection(IntEnum):
    """Each of these is given for every direction, before the next."""

    INITIAL = 0  # the first state
    W_IH = auto()
    D_W_IH = auto()
    D_W_HH = auto()
    D_W_HR = auto()


def _position(s: Signature, name: OfDirection, direction: int) -> int:
    return len(Backward) + name * s.directions + direction


def projections(signature: Signature) -> list[Product]:
    s, size, found = signature, signature.cell.gates * signature.hidden, []
    for direction in range(s.directions):
        x, w_ih = matrix(Forward.X, s.dtype, s.features), matrix(Forward.W_IH + direction, s.dtype, s.features)
        out = matrix(Forward.PROJECTED, s.dtype, s.directions * size, direction * size)
        found.append(Product(out, Given(Forward.ROWS), size, Transposed.RIGHT, [Term(x, w_ih, s.features)]))
    return found


def _gate_gradients(s: Signature, direction: int, slot: int = 0, start: Backward = Backward.D_PRE) -> Matrix:
    size = s.cell.slots * s.hidden
    return matrix(start, s.dtype, s.directions * size, direction * size + slot * s.hidden)


def input_gradient(signature: Signature, dtype: torch.dtype) -> Product:
    s, terms = signature, []
    for direction in range(s.directions):
        w_ih = matrix(_position(s, OfDirection.W_IH, direction), s.dtype, s.features)
        terms.append(Term(_gate_gradients(s, direction), w_ih, s.cell.gates * s.hidden))
    return Product(matrix(Backward.DX, dtype, s.features), Given(Backward.ROWS), s.features, Transposed.NEITHER, terms)


def _recurrent_from_saved(s: Signature, direction: int) -> list[tuple[int, int, list[Term]]]:
    """The first gate, the number of gates and the terms of each product.

    There is one for each stage, and one more for a last gate whose recurrent part has a slot of its own.
    """
    found, gate, stages = [], 0, len(s.cell.stages)
    for index, stage in enumerate(s.cell.stages):
        first = (direction * stages + index) * s.width
        operand = matrix(Backward.OPERAND, s.dtype, s.directions * stages * s.width, first)
        pieces = [(gate, gate, stage.gates - s.cell.splits_last_gate)]
        pieces += [(s.cell.gates - 1, s.cell.slots - 1, 1)] * s.cell.splits_last_gate
        for first_gate, slot, gates in pieces:
            found.append(
                (first_gate, gates, [Term(_gate_gradients(s, direction, slot), operand, Given(Backward.ROWS))])
            )
        gate += stage.gates
    return found


def _recurrent_from_output(s: Signature, reverse: int) -> list[tuple[int, int, list[Term]]]:
    """Each step's operand is the output of the step before, and the first step's is the initial state."""
    terms = []
    if reads_output(s):
        later = _gate_gradients(s, reverse, start=Backward.D_PRE if reverse else Backward.D_PRE_FROM_SECOND_STEP)
        start = Backward.Y_FROM_SECOND_STEP if reverse else Backward.Y
        earlier = matrix(start, s.dtype, s.directions * s.width, reverse * s.width)
        terms.append(Term(later, earlier, Given(Backward.ROWS_BUT_A_STEP)))
    if s.stateful:
        first = _gate_gradients(s, reverse, start=Backward.D_PRE_OF_LAST_STEP if reverse else Backward.D_PRE)
        initial = matrix(_position(s, OfDirection.INITIAL, reverse), s.dtype, s.width)
        terms.append(Term(first, initial, Given(Backward.BATCH)))
    return [(0, s.cell.gates, terms)] if terms else []


def has_recurrent_gradient(signature: Signature) -> bool:
    """A single step from zeros has no product for W_hh, unless it saves its operand."""
    return not output_is_operand(signature) or reads_output(signature) or signature.stateful


def weight_gradients(signature: Signature, dtype: torch.dtype) -> list[Product]:
    s, rows, found = signature, Given(Backward.ROWS), []
    for direction in range(s.directions):
        d_w_ih, d_w_hh, d_w_hr = (_position(s, name, direction) for name in list(OfDirection)[OfDirection.D_W_IH :])
        term = Term(_gate_gradients(s, direction), matrix(Backward.X, s.dtype, s.features), rows)
        out = matrix(d_w_ih, dtype, s.features)
        found.append(Product(out, s.cell.gates * s.hidden, s.features, Transposed.LEFT, [term]))
        recurrent = _recurrent_from_output if output_is_operand(s) else _recurrent_from_saved
        for first_gate, gates, terms in recurrent(s, direction):
            out = matrix(d_w_hh, dtype, s.width, first_gate * s.hidden * s.width)
            found.append(Product(out, gates * s.hidden, s.width, Transposed.LEFT, terms))
        if s.projected:
            left = matrix(Backward.D_PROJECTION, s.dtype, s.directions * s.width, direction * s.width)
            term = Term(
                left, matrix(Backward.UNPROJECTED, s.dtype, s.directions * s.hidden, direction * s.hidden), rows
            )
            found.append(Product(matrix(d_w_hr, dtype, s.hidden), s.width, s.hidden, Transposed.LEFT, [term]))
    return found
