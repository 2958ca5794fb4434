"""What each pass of a program loads, computes and stores, as source for one family of time loops.

Forward saves the states, the pre-activations and the results of sums, as far as the gradient reads them. Backward
computes the rest again. Where `active` is false, at padding and beyond the tile's edge, nothing changes.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ..kernels.traced.description import Formulas, Phase
from .derivatives import differentiate
from .nodes import ACTIVE, TRUTH_VALUED, ZERO, Node, ancestry, is_preactivation, node, tensor
from .program import Program
from .source import Body, Exchange, find_exchanges
from .values import in_order


class Pass(NamedTuple):
    name: str
    states: list[Node]
    loaded: dict[Node, str]  # what every phase can read, by its name there
    new_states: list[Node]
    stored: dict[str, list[Node]]  # two groups, each a column of a buffer for each node
    roles: dict[Node, str]  # names for the results


def _if_active(value: Node, otherwise: Node = ZERO) -> Node:
    return node("where", ACTIVE, value, otherwise)


def _named(label: str, nodes: Sequence[Node]) -> dict[Node, str]:
    return {each: f"{label}[{index}]" for index, each in enumerate(nodes)}


def _roles(label: str, nodes: Sequence[Node]) -> dict[Node, str]:
    return {each: f"{label}_{index}" for index, each in enumerate(nodes)}


def _place(run: list[Node], columns: list[Node]) -> int:
    """Where the run starts among the columns. It is added unless it is there: a bias's gradient is often another's."""
    for start in range(len(columns) - len(run) + 1):
        if columns[start : start + len(run)] == run:
            return start
    columns += run
    return len(columns) - len(run)


def _worth_saving(program: Program) -> set[Node]:
    found, by_sample = set(), set[Node]()
    for each in ancestry([*program.outputs, *program.new_states.values()]):
        varying = [arg for arg in each.args if arg.kind != "number"]
        if each.kind in ("sum", "spread") or (varying and by_sample.issuperset(varying) and each.kind != "product"):
            by_sample.add(each)
        if (
            each in program.new_states
            or is_preactivation(each)
            or (each in by_sample and each.kind not in TRUTH_VALUED)
        ):
            found.add(each)
    return found


def _inline(each: Pass, given: Mapping[Node, str], parameters: Sequence[str]) -> tuple[str, int]:
    """One function, for a resident loop. Also how many values its sums pass through shared memory."""
    names = each.loaded | _named(parameters[1], each.states) | dict(given)
    results = {"the new state": each.new_states, **each.stored}
    everything = [value for group in results.values() for value in group]
    body, words = Body(names, everything, each.roles), 0
    for index, exchange in enumerate(find_exchanges(everything, names, {})[0]):
        summed, extras = body.group(exchange.summed), body.group(exchange.extras)
        body.lines.append(f"sums_{index} = math.sum_units(math, units, {summed}, {extras}, {words})")
        body.names |= {value: name.replace("sums", f"sums_{index}") for value, name in exchange.received.items()}
        words += len(exchange.summed) + len(exchange.extras)
    return body.function(each.name, parameters, results), words


def _in_phases(each: Pass, program: Program, parameters: Sequence[str]) -> tuple[str, list[Phase], int]:
    """A function for each phase, for the streamed loop. Also how many vectors they hand on through memory."""
    stored = list(each.stored.values())
    wanted = [*each.new_states, *stored[0], *stored[1]]
    exchanges, ready = find_exchanges(wanted, each.loaded | _named("", each.states), program.products)
    nothing = Exchange(None, [], [], {})
    exchanges = exchanges or [nothing]
    received = [_named("carried", each.states)] + [exchange.received for exchange in exchanges]
    sent = [*exchanges, nothing]

    # A value is computed in the first phase that needs it, and handed on if a later one does. A truth value is not.
    home = {value: phase for phase, names in enumerate(received) for value in names}
    handed = set[Node]()
    for phase, exchange in enumerate(sent):
        needed = [*(exchange.product.args if exchange.product else ()), *exchange.summed, *exchange.extras]
        needed += each.new_states if phase == len(exchanges) else []
        for value in ancestry(needed + [value for value in wanted if ready[value] == phase], home | each.loaded):
            if value not in each.loaded and value.kind != "number" and value.kind not in TRUTH_VALUED:
                if home.setdefault(value, phase) < phase:
                    handed.add(value)
    slots = sorted([value for value in home if value in handed], key=home.__getitem__)

    functions, phases, words = [], [], len(slots)
    for phase, exchange in enumerate(sent):
        earlier, own = [value for value in slots if home[value] < phase], [v for v in slots if home[v] == phase]
        columns = [tuple(k for k, value in enumerate(group) if ready[value] == phase) for group in stored]
        results = {
            "the next product's operand": exchange.product.args if exchange.product else (),
            "to sum over units": exchange.summed + exchange.extras,
            **({"the new state": each.new_states} if phase == len(exchanges) else {"for later phases": own}),
            **{label: [group[k] for k in ks] for (label, group), ks in zip(each.stored.items(), columns, strict=True)},
        }
        names = each.loaded | _named("carried", earlier) | received[phase]
        body = Body(names, [value for group in results.values() for value in group], each.roles)
        functions.append(body.function(f"{each.name}_{phase}", parameters, results))
        product = exchange.product and (exchange.product.detail or exchange.product)
        index = list(program.products).index(product) if product else -1
        phases.append(Phase(index, len(exchange.summed), len(exchange.extras), words, len(earlier), *columns))
        words += len(exchange.summed) + len(exchange.extras)
    return "\n\n".join(functions), phases, words


def _legend(program: Program) -> str:
    def span(nodes: Sequence[Node], among: Sequence[Node]) -> str:
        first = among.index(nodes[0])
        return f"[{first}]" if len(nodes) == 1 else f"[{first}:{first + len(nodes)}]"

    def origin(value: Node) -> str:
        source = getattr(value.detail, "source", value.detail)
        labels = [each.label for each in in_order([source], attrgetter("operands")) if each.label]
        return source.label or (f"from {', '.join(labels)}" if labels else "made outside the loop")

    lines = [f"state[{index}]: {origin(each)}" for index, each in enumerate(program.states)]
    lines = [line for index, line in enumerate(lines) if not line.endswith(f": state[{index}]")]
    for label, nodes in (
        ("x", program.inputs),
        ("vector", program.vectors),
        *[("product", g) for g in program.products.values()],
    ):
        lines += [f"{label}{span(list(run), nodes)}: {text}" for text, run in groupby(nodes, origin)]
    return "".join(f"# {line}\n" for line in lines)


def write_formulas(program: Program, resident: bool, differentiable: bool) -> Formulas:
    """A resident loop does the one product itself, before the forward formula and after the backward one."""
    p = program
    gates = [gate for group in p.products.values() for gate in group]
    vectors = {ACTIVE: "active"} | _named("vector", p.vectors)
    d_new = [node("d_state", detail=index) for index in range(len(p.states))]
    dy, outputs = [node("dy", detail=index) for index in range(len(p.outputs))], list(map(_if_active, p.outputs))
    seeds = [*zip([p.new_states[each] for each in p.states], d_new, strict=True), *zip(p.outputs, dy, strict=True)]
    given = [
        each for each in (*p.inputs, *p.vectors, *p.states) if each.kind == "state" or each.detail.source.requires_grad
    ]
    d = differentiate(seeds if differentiable else [], {*given, *(gates if resident else ())}, p.products)

    d_rows, d_vectors = [_if_active(d[each]) for each in p.inputs], list[Node]()
    gate_columns = [_place([_if_active(d[each]) for each in group], d_rows) for group in p.products.values()]
    vector_columns = [
        _place([_if_active(d[each]) for each in group], d_vectors) if group[0] in given else -1
        for group in p.vector_groups
    ]
    d_states = [_if_active(d[each], passed) for each, passed in zip(p.states, d_new, strict=True)]
    candidates = _worth_saving(p)
    saved = [each for each in ancestry([*d_rows, *d_vectors, *d_states], candidates) if each in candidates]

    new_states = [each if p.new_states[each] is each else _if_active(p.new_states[each], each) for each in p.states]
    stored = {"saved for backward": list(map(tensor, saved)), "the output": outputs}
    roles = _roles("saved", saved) | _roles("new_state", new_states) | _roles("output", outputs)
    passes = [Pass("forward", p.states, vectors | _named("x", p.inputs), new_states, stored, roles)]
    if differentiable:
        stored = {"the gradients of x, then of other products": d_rows, "the vectors' gradients": d_vectors}
        roles = _roles("d_vector", d_vectors) | _roles("d_product", d_rows) | _roles("d_x", d_rows[: len(p.inputs)])
        loaded = vectors | _named("saved", saved) | _named("dy", dy)
        passes.append(Pass("backward", d_new, loaded, d_states, stored, roles | _roles("d_old_state", d_states)))

    sources, phases, words = [_legend(p)], [], []
    for each, read in zip(passes, (["x"], ["saved", "dy"]), strict=False):
        if resident and each.name == "forward":
            source, count = _inline(
                each, _named("product", gates), ["active", "state", *read, "vector", "product", "units"]
            )
        elif resident:
            source, count = _inline(each, {}, ["active", "d_state", *read, "vector", "units"])
        else:
            source, found, count = _in_phases(each, p, ["active", "carried", *read, "vector", "product", "sums"])
            phases.append(tuple(found))
        sources.append(source)
        words.append(count)
    sizes = len(saved), len(d_rows), len(d_vectors), tuple(gate_columns), tuple(vector_columns)
    return Formulas("\n\n".join(sources), tuple(phases), max(words), *sizes)
