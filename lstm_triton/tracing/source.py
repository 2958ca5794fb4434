"""Writing a pass as Python, in the subset that Triton compiles.

A pass is cut into phases wherever the units must exchange values: at a product, and at a sum over units.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy

from .nodes import TRUTH_VALUED, Node, ancestry

_INLINE_LENGTH = 48
_PRECEDENCE = {"<": 1, "<=": 1, "==": 1, "!=": 1, "|": 2, "&": 3, "+": 4, "-": 4, "*": 5, "/": 5}
_UNARY, _ATOM = 6, 7
_NOUNS = {"+": "total", "-": "difference", "*": "term", "/": "ratio", "where": "chosen", "gated": "kept"}


class Exchange(NamedTuple):
    """What passes between units before a phase."""

    product: Node | None  # a "product" or a "transposed"
    summed: list[Node]
    extras: list[Node]  # as many of `summed`, from the first, also give their spread, with these added
    received: dict[Node, str]  # each result, as the phase names it


def find_exchanges(
    results: Sequence[Node], known: Mapping[Node, str], gates: Mapping[Node, Sequence[Node]]
) -> tuple[list[Exchange], dict[Node, int]]:
    """Each as early as it can be, with one product at most. Also the first phase that can compute each node."""
    order, exchanges = ancestry(results, known), list[Exchange]()
    ready = dict.fromkeys([each for each in order if each in known], 0)
    while True:
        waiting = []
        for each in order:
            if each not in ready and all(arg in ready for arg in each.args):
                if each.kind in ("product", "transposed", "sum", "spread"):
                    waiting.append(each)
                else:
                    ready[each] = max([ready[arg] for arg in each.args], default=0)
        if not waiting:
            return exchanges, ready
        product = next((each for each in waiting if each.kind in ("product", "transposed")), None)
        spreads, sums = ([each for each in waiting if each.kind == kind] for kind in ("spread", "sum"))
        summed = [each.args[0] for each in spreads]
        summed += [each.args[0] for each in sums if each.args[0] not in summed]
        received = {each: f"sums[{summed.index(each.args[0])}]" for each in sums}
        received |= {each: f"sums[{len(summed) + index}]" for index, each in enumerate(spreads)}
        if product:
            received |= {each: f"product[{index}]" for index, each in enumerate(gates.get(product, [product]))}
        exchanges.append(Exchange(product, summed, [each.args[1] for each in spreads], received))
        ready |= dict.fromkeys([*received, *([product] if product else [])], len(exchanges))


def _wrapped(group: str) -> list[str]:
    return textwrap.wrap(group, 100, initial_indent=" " * 4, subsequent_indent=" " * 5)


def _number(value: float) -> str:
    with numpy.errstate(over="ignore"):
        rounded = numpy.float32(value if abs(value) >= 2.0**-126 or value != value else 0)
    return str(rounded) if math.isfinite(rounded) else f'float("{rounded}")'


class Body:
    """The statements of one function. A short expression with one use is written where it is used."""

    def __init__(self, names: Mapping[Node, str], everything: Sequence[Node], roles: Mapping[Node, str]) -> None:
        """`names` are what the function is given, and `everything` all that it must give. `roles` name results."""
        self.names, self.roles, self.lines, self._counts = dict(names), roles, list[str](), Counter[str]()
        order = ancestry(everything, names)
        self._uses = Counter([*everything, *[arg for each in order if each not in names for arg in each.args]])

    def _operand(self, value: Node, least: int) -> str:
        text, precedence = self._expression(value)
        return text if precedence >= least else f"({text})"

    def _spelled_out(self, value: Node) -> tuple[str, int]:
        kind, args = value.kind, value.args
        if kind in _PRECEDENCE:
            level = _PRECEDENCE[kind]
            return f"{self._operand(args[0], level + (level == 1))} {kind} {self._operand(args[1], level + 1)}", level
        if kind in ("negative", "~"):
            return ("-" if kind == "negative" else "~") + self._operand(args[0], _ATOM), _UNARY
        if kind in ("detach", "squares"):
            return self._expression(args[0])
        return f"math.{kind}({', '.join(self._operand(each, 0) for each in args)})", _ATOM

    def _assign(self, value: Node, text: str) -> str:
        noun = "test" if value.kind in TRUTH_VALUED else _NOUNS.get(value.kind, value.kind)
        if value not in self.roles:
            self._counts[noun] += 1
        self.names[value] = self.roles.get(value) or f"{noun}_{self._counts[noun]}"
        self.lines.append(f"{self.names[value]} = {text}")
        return self.names[value]

    def _expression(self, value: Node) -> tuple[str, int]:
        if value in self.names:
            return self.names[value], _ATOM
        if value.kind == "number":
            return _number(value.detail), _UNARY
        text, precedence = self._spelled_out(value)
        if self._uses[value] > 1 or len(text) > _INLINE_LENGTH:
            return self._assign(value, text), _ATOM
        return text, precedence

    def name(self, value: Node) -> str:
        text = self._expression(value)[0]
        return text if value in self.names or value.kind == "number" else self._assign(value, text)

    def group(self, values: Sequence[Node]) -> str:
        return f"({', '.join(map(self.name, values))}{',' * (len(values) == 1)})"

    def function(self, name: str, parameters: Sequence[str], results: Mapping[str, Sequence[Node]]) -> str:
        groups = {label: self.group(values) for label, values in results.items()}
        returned = [line for label, group in groups.items() for line in (f"    # {label}", *_wrapped(f"{group},"))]
        lines = [*self.lines, "return (", *returned, ")"]
        return "\n    ".join([f"def {name}(math: Math, {', '.join(parameters)}):", *lines]) + "\n"
