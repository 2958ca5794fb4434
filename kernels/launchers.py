"""The time loop of one layer, forward and backward, in either kernel family."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import Form, Gradients, Outputs, Parameters, Saved
from .call import Call, Results
from .cells import FORMULAS
from .exchange import CHUNK_VALUES
from .gemms import project
from .launch import Constants, Variant
from .plan import Plan, Resident, Stepwise
from .resident_backward import resident_backward
from .resident_forward import resident_forward
from .spec import CELLS, Cell
from .stepwise import stepwise_backward, stepwise_forward

State = tuple[Tensor | None, ...]


class _Variants(NamedTuple):
    """One for each stage."""

    forward: list[Variant]
    backward: list[Variant]


def _form(cell: Cell, stage: int, hidden: int, directions: int, exact: bool) -> Constants:
    step, gradient = FORMULAS[cell.stages[stage].formulas]
    form = Form(
        hidden=hidden,
        directions=directions,
        all_gates=cell.gates,
        all_slots=cell.slots,
        stages=len(cell.stages),
        stage=stage,
        first_gate=cell.stages[stage].first_gate,
        gates=cell.stages[stage].gates,
        slots=cell.stages[stage].gates + cell.splits_last_gate,
        states=cell.carried,
        peepholes=cell.peepholes,
        exact=exact,
    )
    return Constants(form, step=step, gradient=gradient)


@cache
def _make_variants(
    cell_name: str, hidden: int, directions: int, exact: bool, tiling: Resident | Stepwise, features: int
) -> _Variants:
    cell, variants = CELLS[cell_name], _Variants([], [])
    forms = [_form(cell, stage, hidden, directions, exact) for stage in range(len(cell.stages))]
    sizes = Constants(tiling)
    for form, following in zip(forms, forms[1:] + forms[:1], strict=True):
        if isinstance(tiling, Resident):
            options = tiling.warps, tiling.blocks > 1
            variants.forward.append(Variant(resident_forward, (form, sizes), *options))
            variants.backward.append(Variant(resident_backward, (form, sizes), *options))
        else:
            options = tiling.warps, False
            variants.forward.append(Variant(stepwise_forward, (features, form, sizes), *options))
            variants.backward.append(Variant(stepwise_backward, (form, following, sizes), *options))
    return variants


def _variants(call: Call, plan: Plan, features: int = 0) -> _Variants:
    """`features` is the width of an input that the kernel projects itself."""
    return _make_variants(call.cell, call.hidden, len(call.weights), call.exact, plan.tiling, features)


def _parameters(call: Call) -> Parameters:
    _, w_hh, b_ih, b_hh, _, peephole = zip(*call.weights, strict=True)
    biased = b_ih[0] is not None
    return Parameters(
        w_hh, b_ih if biased else None, b_hh if biased else None, None if peephole[0] is None else peephole
    )


def _launch_resident(variant: Variant, call: Call, plan: Plan, all_to_all: bool, *tensors: Any) -> None:
    tiling, directions, mailboxes = plan.tiling, len(call.weights), None
    assert isinstance(tiling, Resident)
    if tiling.blocks > 1:
        message = (tiling.blocks if all_to_all else 1) * tiling.chunks * CHUNK_VALUES.value
        count = plan.groups * directions * tiling.tiles
        mailboxes = call.x.new_zeros(count * 2 * message, dtype=call.x.dtype if tiling.packed else torch.float32)
    run = variant.bind(plan.grid, *tensors, mailboxes)
    for first_direction in range(0, directions, plan.grid[1]):
        run(first_direction, call.steps, call.batch)


def _state(call: Call, h: Tensor | None, c: Tensor | None) -> State:
    return (h, c, None)[: CELLS[call.cell].carried]


def _copy(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            target.zero_() if source is None else target.copy_(source)


def _launch_steps(
    variants: list[Variant],
    order: list[tuple[int, int]],
    call: Call,
    plan: Plan,
    leading: tuple[Any, ...],
    given: State,
    wanted: State,
    trailing: tuple[Any, ...],
) -> None:
    """Launch each (step, stage) in `order`, carrying the state from `given` to `wanted` in float32."""

    def carrier() -> State:
        return tuple([call.x.new_empty(len(call.weights), call.batch, call.hidden, dtype=torch.float32) for _ in given])

    if call.steps == 1:  # where the copies below would be most of the launches
        states = [given, *[carrier() for _ in order[1:]], wanted]
        for (step, stage), source, target in zip(order, states, states[1:], strict=False):
            variants[stage].bind(plan.grid, *leading, source, target, *trailing)(step, 1, call.batch)
        return
    copies = [carrier(), carrier()]
    _copy(copies[0], given)
    runs = [[each.bind(plan.grid, *leading, *pair, *trailing) for each in variants] for pair in (copies, copies[::-1])]
    for done, (step, stage) in enumerate(order):
        runs[done % 2][stage](step, call.steps, call.batch)
    _copy(wanted, copies[len(order) % 2])


def _step_order(call: Call) -> list[tuple[int, int]]:
    return [(step, stage) for step in range(call.steps) for stage in range(len(CELLS[call.cell].stages))]


def run_forward(call: Call, plan: Plan, results: Results) -> None:
    inputs = _parameters(call), call.sequences
    initial, final = _state(call, call.h0, call.c0), _state(call, results.h_n, results.c_n)
    buffers = Outputs(results.y, results.gates, results.cells), Saved(*results[-3:])
    if isinstance(plan.tiling, Resident):
        variant = _variants(call, plan).forward[0]
        _launch_resident(variant, call, plan, False, project(call), *inputs, initial, final, *buffers)
        return
    if call.steps == 1 and len(CELLS[call.cell].stages) == 1:
        variant, w_ih = _variants(call, plan, call.x.shape[-1]).forward[0], tuple([each.w_ih for each in call.weights])
        variant.bind(plan.grid, call.x, w_ih, *inputs, initial, final, *buffers)(0, 1, call.batch)
        return
    variants = _variants(call, plan).forward
    _launch_steps(variants, _step_order(call), call, plan, (project(call), None, *inputs), initial, final, buffers)


def run_backward(
    call: Call, plan: Plan, results: Results, d_final: State, d_initial: State, gradients: Gradients
) -> None:
    inputs, buffers = (_parameters(call), call.sequences), (Saved(*results[-3:]), gradients)
    given, wanted, variants = _state(call, *d_final), _state(call, *d_initial), _variants(call, plan).backward
    if isinstance(plan.tiling, Resident):
        _launch_resident(variants[0], call, plan, True, *inputs, given, wanted, *buffers)
        return
    order = _step_order(call)[::-1]
    if d_initial[0] is not None:
        order.append((-1, len(variants) - 1))
    _launch_steps(variants, order, call, plan, inputs, given, wanted, buffers)
