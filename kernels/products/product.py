"""A matrix product by addresses. A view of a tensor would cost the host as much as launching the product does."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Matrix(NamedTuple):
    """Row-major, somewhere within a tensor, which it keeps alive."""

    owner: Tensor
    at: int
    stride: int  # between rows, in values


def matrix(owner: Tensor, stride: int, first: int = 0) -> Matrix:
    """From that many values into the tensor's memory."""
    return Matrix(owner, owner.data_ptr() + first * owner.itemsize, stride)


class Transposed(IntEnum):
    """Which operands are stored as their transposes."""

    NEITHER = 0
    LEFT = 1
    RIGHT = 2
    BOTH = 3


class Term(NamedTuple):
    left: Matrix
    right: Matrix
    depth: int


class Product(NamedTuple):
    """out = the sum of left @ right over one or two terms. The operands have one type, and `out` that or float32."""

    out: Matrix
    height: int
    width: int
    transposed: Transposed
    terms: list[Term]
