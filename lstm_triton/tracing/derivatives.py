"""The gradient of a step, as more nodes. No slope is taken from a saturated result, and a mask selects."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from .nodes import ONE, TRUTH_VALUED, ZERO, Node, ancestry, call, compare, node, number, tensor, total, where


def _sigmoid_slope(x: Node) -> Node:
    return node("*", call("sigmoid", x), call("complement", x))


def _to_winner(d: Node, loses: Node, ties: Node) -> Node:
    return where(loses, 0, where(ties, d * 0.5, d))


def _erf_slope(x: Node) -> Node:
    return call("exp", -(x * x)) * (2 / math.sqrt(math.pi))


# From the result's gradient d, the result r and the arguments, the gradient of each argument.
_RULES: dict[str, Callable[..., Sequence[Node]]] = {
    "+": lambda d, r, x, y: (d, d),
    "-": lambda d, r, x, y: (d, -d),
    "*": lambda d, r, x, y: (d * y, d * x),
    "/": lambda d, r, x, y: (d / y, -(d / y * r)),
    "negative": lambda d, r, x: (-d,),
    "where": lambda d, r, condition, x, y: (ZERO, where(condition, d, 0), where(condition, 0, d)),
    "sigmoid": lambda d, r, x: (d * _sigmoid_slope(x),),
    "complement": lambda d, r, x: (-(d * _sigmoid_slope(x)),),
    "gated": lambda d, r, x, y: (d * (y * _sigmoid_slope(x)), call("gated", x, d)),
    "tanh": lambda d, r, x: (d * call("tanh_slope", x),),
    "softplus": lambda d, r, x: (d * call("sigmoid", x),),
    "exp": lambda d, r, x: (d * r,),
    "expm1": lambda d, r, x: (d * call("exp", x),),
    "log": lambda d, r, x: (d / x,),
    "log1p": lambda d, r, x: (d / (x + 1),),
    "sqrt": lambda d, r, x: (d / (r * 2),),
    "rsqrt": lambda d, r, x: (d * r * (r * r * -0.5),),
    "power": lambda d, r, x, y: (d * y * call("power", x, y - ONE), ZERO),
    "erf": lambda d, r, x: (d * _erf_slope(x),),
    "erfc": lambda d, r, x: (-(d * _erf_slope(x)),),
    "abs": lambda d, r, x: (d * (number(x > 0) - (x < 0)),),
    "maximum": lambda d, r, x, y: [_to_winner(d, loses, compare("==", x, y)) for loses in (x < y, y < x)],
    "minimum": lambda d, r, x, y: [_to_winner(d, loses, compare("==", x, y)) for loses in (y < x, x < y)],
    "sum": lambda d, r, x: (node("sum", tensor(d)),),
}


def differentiate(
    seeds: Iterable[tuple[Node, Node]], leaves: Collection[Node], gates: Mapping[Node, Sequence[Node]]
) -> Mapping[Node, Node]:
    """Every node's gradient, from those of some results. It stops at `leaves`. `gates` are those of each product.

    A value that is the same for all units, such as a mean, has each unit's share of its gradient until a sum.
    """
    terms: dict[Node, list[Node]] = defaultdict(list)
    for result, seed in seeds:
        terms[result].append(seed)
    order, reached = ancestry(list(terms), leaves), set(leaves)
    for each in order:
        passes_on = each.kind not in TRUTH_VALUED and each.kind != "detach" and reached.intersection(each.args)
        if passes_on or each.kind == "gate":  # whose weights have a gradient, whatever its operand is
            reached.add(each)
    found: dict[Node, Node] = defaultdict(lambda: ZERO)
    for each in reversed(order):
        d = found[each] = total(terms[each]) if each in reached else ZERO
        if each.kind == "product" and each in reached and any(found[gate] is not ZERO for gate in gates[each]):
            terms[each.args[0]].append(node("transposed", *[tensor(found[gate]) for gate in gates[each]], detail=each))
        elif d is ZERO or each in leaves or each.kind == "gate":
            continue
        elif each.kind == "squares":
            (mean, *values), scale = each.detail, node("sum", tensor(d))
            for value in values:
                terms[value].append((value - mean) * (scale * 2))
        else:
            for arg, term in zip(each.args, _RULES[each.kind](d, each, *each.args), strict=True):
                terms[arg].append(term)
    return found
