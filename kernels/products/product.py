"""A list of matrix products, written once for all the calls of a signature.

A view of a tensor, or even a new tuple for each matrix, would cost the host as much as launching the product does. So a
call only gives a flat tuple of its addresses and sizes, and the list says which of them goes where.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

RunProducts = Callable[[Sequence[int], int], None]  # with the numbers that a call gives, on that stream


class Given(NamedTuple):
    """One of the numbers that a call gives, plus a constant."""

    position: int
    plus: int = 0


class Matrix(NamedTuple):
    """Row-major."""

    at: Any  # an address, or a `Given`
    dtype: torch.dtype
    stride: int  # between rows, in values


def matrix(position: int, dtype: torch.dtype, stride: int, first: int = 0) -> Matrix:
    """From that many values into the buffer whose address a call gives at that position."""
    return Matrix(Given(position, first * dtype.itemsize), dtype, stride)


class Transposed(IntEnum):
    """Which operands are stored as their transposes."""

    NEITHER = 0
    LEFT = 1
    RIGHT = 2
    BOTH = 3


class Term(NamedTuple):
    left: Matrix
    right: Matrix
    depth: Any  # a number, or a `Given`


class Product(NamedTuple):
    """out = the sum of left @ right over one or two terms. The operands have one type, and `out` that or float32."""

    out: Matrix
    height: Any  # a number, or a `Given`
    width: int
    transposed: Transposed
    terms: list[Term]


def bind(products: Sequence[Product], given: Sequence[int]) -> list[Product]:
    """With numbers in the place of each `Given`."""

    def number(value: Any) -> int:
        return given[value.position] + value.plus if isinstance(value, Given) else value

    def placed(each: Matrix) -> Matrix:
        return Matrix(number(each.at), each.dtype, each.stride)

    def bound(terms: list[Term]) -> list[Term]:
        return [Term(placed(left), placed(right), number(depth)) for left, right, depth in terms]

    return [Product(placed(each.out), number(each.height), *each[2:4], bound(each.terms)) for each in products]
