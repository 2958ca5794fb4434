"""The language of a fused step. A node is a float32 number, or a truth value, for every sample and unit.

Equal expressions are the same object, so nothing is computed twice.
"""

import operator
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

import numpy

from .values import in_order

TRUTH_VALUED = {"<", "<=", "==", "!=", "&", "|", "~", "active"}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}


class Node:
    """`kind` is an operator's sign, the name of a function of `math`, or one of these:

    number                   `detail` is its value
    state, constant          carried from step to step; a constant never changes
    input, vector            from outside the loop: for each step and sample, or for each unit
    product, gate            all the matmuls with one operand, and one result of them
    transposed               the gradient of a product's operand, from those of its gates
    sum                      over a head's units
    spread                   the sum of the first argument's squared distances from its mean, and of the second
    detach, squares          their argument, with no gradient or with that of a sum of squared distances
    """

    def __init__(self, kind: str, args: tuple["Node", ...], detail: Any) -> None:
        self.kind, self.args, self.detail = kind, args, detail

    def __add__(self, other: "Operand") -> "Node":
        return _add(self, number(other))

    def __sub__(self, other: "Operand") -> "Node":
        other = number(other)
        if self is ONE and other.kind in ("sigmoid", "complement"):  # subtracting would lose a saturated gate
            return node("complement" if other.kind == "sigmoid" else "sigmoid", *other.args)
        return self if other is ZERO else -other if self is ZERO else _arithmetic("-", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        other = number(other)
        for gate, value in ((self, other), (other, self)):
            if gate is ONE:
                return value
            if gate.kind == "sigmoid" and value.kind == "state":
                return node("gated", *gate.args, value)
        return _arithmetic("*", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self if number(other) is ONE else _arithmetic("/", self, number(other))

    def __neg__(self) -> "Node":
        if self.kind == "number":
            return number(-self.detail)
        return self.args[0] if self.kind == "negative" else node("negative", self)

    def __lt__(self, other: "Operand") -> "Node":
        return compare("<", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return compare("<=", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return compare("<", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return compare("<=", other, self)


Operand = Node | float
_made: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def node(kind: str, *args: Node, detail: Any = None) -> Node:
    key = kind, args, repr(detail) if kind == "number" else detail
    return _made.setdefault(key, Node(kind, args, detail))


def number(value: Operand) -> Node:
    """A truth value counts as 0 or 1."""
    if isinstance(value, Node):
        return where(value, ONE, ZERO) if value.kind in TRUTH_VALUED else value
    return node("number", detail=float(value) + 0.0)


ZERO, ONE, ACTIVE = number(0), number(1), node("active")


def truth(value: Operand) -> Node:
    if isinstance(value, Node) and value.kind == "where" and value.args[1:] == (ONE, ZERO):
        return value.args[0]
    return value if isinstance(value, Node) and value.kind in TRUTH_VALUED else compare("!=", value, 0)


def compare(sign: str, left: Operand, right: Operand) -> Node:
    left, right = number(left), number(right)
    if left.kind == right.kind == "number":  # the kernels need a tensor
        return node("|" if _COMPARISONS[sign](left.detail, right.detail) else "&", ACTIVE, node("~", ACTIVE))
    return node(sign, left, right)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Node:
    chosen, otherwise = number(chosen), number(otherwise)
    return chosen if chosen is otherwise else node("where", truth(condition), chosen, otherwise)


def tensor(value: Operand) -> Node:
    """For a function that cannot take a plain number."""
    value = number(value)
    return node("where", ACTIVE, value, value) if value.kind == "number" else value


def call(function: str, *args: Operand) -> Node:
    return node(function, tensor(args[0]), *map(number, args[1:]))


def _arithmetic(sign: str, left: Node, right: Node) -> Node:
    left = number(left)
    if left.kind == right.kind == "number":
        with numpy.errstate(all="ignore"):
            return number(_ARITHMETIC[sign](numpy.float64(left.detail), right.detail))
    return node(sign, left, right)


def is_sum_of(kinds: tuple[str, ...], value: Node) -> bool:
    return value.kind in kinds or (value.kind == "+" and all(is_sum_of(kinds, each) for each in value.args))


def is_preactivation(value: Node) -> bool:
    """Without its biases."""
    return is_sum_of(("gate", "input"), value)


def _with_bias_apart(value: Node) -> tuple[Node, Node] | None:
    if is_preactivation(value):
        return value, ZERO
    if is_sum_of(("vector",), value):
        return ZERO, value
    if value.kind == "+" and is_preactivation(value.args[0]) and is_sum_of(("vector",), value.args[1]):
        return value.args[0], value.args[1]
    return None


def _add(left: Node, right: Node) -> Node:
    """(W x + a) + (U h + b) becomes (W x + U h) + (a + b): one value to save, and one that never changes."""

    def plain(left: Node, right: Node) -> Node:
        return left if right is ZERO else right if left is ZERO else _arithmetic("+", left, right)

    if (first := _with_bias_apart(left)) and (second := _with_bias_apart(right)):
        return plain(plain(first[0], second[0]), plain(first[1], second[1]))
    return plain(number(left), right)


def total(terms: Iterable[Node]) -> Node:
    return reduce(operator.add, terms, ZERO)


def ancestry(results: Iterable[Node], known: Any = ()) -> list[Node]:
    """Each after its arguments. What is `known` is listed without them."""
    return in_order(results, lambda each: () if each in known else each.args)


def substitute(results: list[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    behind = in_order(results, lambda each: each.args + (each.detail if each.kind == "squares" else ()))
    for each in behind:
        detail = tuple(new[part] for part in each.detail) if each.kind == "squares" else each.detail
        new.setdefault(each, node(each.kind, *[new[arg] for arg in each.args], detail=detail))
    return [new[each] for each in results]
