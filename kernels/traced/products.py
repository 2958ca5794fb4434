"""A traced cell's products over all rows at once: its input's projection, and the gradients of its matrices."""

from enum import IntEnum, auto
from functools import cache

import torch

from ..products.cublas import Gemms
from ..products.product import Given, Product, Term, Transposed, matrix
from .description import Description, Formulas


class At(IntEnum):
    """The positions of what a call gives. Forward gives the first four, and its COLUMNS are the projected input."""

    ROWS = 0
    X = auto()
    PROJECTION = auto()  # the matrix
    COLUMNS = auto()  # backward, their gradients: [rows, heads, gradient columns, hidden]
    OPERANDS = auto()  # [rows, heads, products, hidden]
    DX = auto()
    D_PROJECTION = auto()
    D_RECURRENT = auto()


ROWS = Given(At.ROWS)


class TracedProducts:
    def __init__(self, description: Description, formulas: Formulas) -> None:
        d, self.description, self.formulas = description, description, formulas
        self.projected, self.stride = (count * d.heads * d.hidden for count in (d.inputs, formulas.gradient_columns))
        self.weight_dtype = d.dtype if d.weight_dtype == d.dtype else torch.float32  # of the gradient
        self._x, self._projection = matrix(At.X, d.dtype, d.features), matrix(At.PROJECTION, d.dtype, d.features)
        out, term = matrix(At.COLUMNS, d.dtype, self.projected), Term(self._x, self._projection, d.features)
        self.project = Gemms([Product(out, ROWS, self.projected, Transposed.RIGHT, [term])], d.dtype, d.exact)
        self.gradients = cache(self._gradients)

    def _gradients(self, of_input: bool, of_projection: bool, of_recurrent: bool) -> Gemms:
        d, products = self.description, self._recurrent_gradients() if of_recurrent else []
        d_columns = matrix(At.COLUMNS, d.dtype, self.stride)
        if of_projection:
            out, term = matrix(At.D_PROJECTION, d.dtype, d.features), Term(d_columns, self._x, ROWS)
            products.append(Product(out, self.projected, d.features, Transposed.LEFT, [term]))
        if of_input:
            out, term = matrix(At.DX, d.dtype, d.features), Term(d_columns, self._projection, self.projected)
            products.append(Product(out, ROWS, d.features, Transposed.NEITHER, [term]))
        return Gemms(products, d.dtype, d.exact)

    def _recurrent_gradients(self) -> list[Product]:
        """One for each head and operand."""
        d, found, first_row = self.description, [], 0
        for head in range(d.heads):
            for index, (first, gates) in enumerate(zip(self.formulas.first_of_gates, d.gates, strict=True)):
                column, operand = head * self.formulas.gradient_columns + first, head * len(d.gates) + index
                left = matrix(At.COLUMNS, d.dtype, self.stride, column * d.hidden)
                right = matrix(At.OPERANDS, d.dtype, d.heads * len(d.gates) * d.hidden, operand * d.hidden)
                out, height = (
                    matrix(At.D_RECURRENT, self.weight_dtype, d.hidden, first_row * d.hidden),
                    gates * d.hidden,
                )
                found.append(Product(out, height, d.hidden, Transposed.LEFT, [Term(left, right, ROWS)]))
                first_row += height
        return found
