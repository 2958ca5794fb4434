"""A traced cell's products over all rows at once: its input's projection, and the gradients of its matrices."""

import torch
from torch import Tensor

from ..products import cublas
from ..products.product import Product, Term, Transposed, matrix
from .description import Description, Formulas


class TracedProducts:
    """Each `out` is a fresh tensor, and `d_columns` is [rows, heads, gradient columns, hidden]."""

    def __init__(self, description: Description, formulas: Formulas) -> None:
        d, self.description, self.formulas = description, description, formulas
        self.projected, self.stride = (count * d.heads * d.hidden for count in (d.inputs, formulas.gradient_columns))
        self.weight_dtype = d.dtype if d.weight_dtype == d.dtype else torch.float32  # of the gradient

    def run(self, products: list[Product]) -> None:
        cublas.run(products, self.description.dtype, self.description.exact)

    def projection(self, rows: int, x: Tensor, weight: Tensor, out: Tensor) -> Product:
        features = self.description.features
        term = Term(matrix(x, features), matrix(weight, features), features)
        return Product(matrix(out, self.projected), rows, self.projected, Transposed.RIGHT, [term])

    def input_gradient(self, rows: int, d_columns: Tensor, weight: Tensor, out: Tensor) -> Product:
        features = self.description.features
        term = Term(matrix(d_columns, self.stride), matrix(weight, features), self.projected)
        return Product(matrix(out, features), rows, features, Transposed.NEITHER, [term])

    def projection_gradient(self, rows: int, d_columns: Tensor, x: Tensor, out: Tensor) -> Product:
        features = self.description.features
        term = Term(matrix(d_columns, self.stride), matrix(x, features), rows)
        return Product(matrix(out, features), self.projected, features, Transposed.LEFT, [term])

    def weight_gradients(self, rows: int, d_columns: Tensor, operands: Tensor, out: Tensor) -> list[Product]:
        """One for each head and operand. `operands` is [rows, heads, products, hidden]."""
        d, found, first_row = self.description, [], 0
        for head in range(d.heads):
            for index, (first, gates) in enumerate(zip(self.formulas.first_of_gates, d.gates, strict=True)):
                left = matrix(d_columns, self.stride, (head * self.formulas.gradient_columns + first) * d.hidden)
                right = matrix(operands, d.heads * len(d.gates) * d.hidden, (head * len(d.gates) + index) * d.hidden)
                result, height = matrix(out, d.hidden, first_row * d.hidden), gates * d.hidden
                found.append(Product(result, height, d.hidden, Transposed.LEFT, [Term(left, right, rows)]))
                first_row += height
        return found
