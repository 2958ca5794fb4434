"""The time loop of one layer, forward and backward, in either kernel family."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .arguments import Form, Gradients, Outputs, Parameters, Saved
from .call import Call, Results
from .cells import FORMULAS
from .exchange import CHUNK_WORDS
from .gemms import project
from .launch import launch
from .plan import Plan, Resident
from .resident_backward import resident_backward
from .resident_forward import resident_forward
from .spec import CELLS
from .stepwise import stepwise_backward, stepwise_forward

State = tuple[Tensor | None, ...]


@cache
def _constants(sizes: Any) -> Any:
    """Inside a kernel, a plain int that comes from an attribute is not taken for a compile-time constant."""
    return type(sizes)(**{name: tl.constexpr(value) for name, value in vars(sizes).items()})


@cache
def _describe_stages(cell_name: str, hidden: int, directions: int, exact: bool) -> list[tuple[Any, Any, Form]]:
    cell = CELLS[cell_name]
    return [
        (
            *FORMULAS[stage.formulas],
            Form(
                hidden=hidden,
                directions=directions,
                all_gates=cell.gates,
                all_slots=cell.slots,
                stages=len(cell.stages),
                stage=index,
                first_gate=stage.first_gate,
                gates=stage.gates,
                slots=stage.gates + cell.splits_last_gate,
                states=cell.carried,
                peepholes=cell.peepholes,
                exact=exact,
            ),
        )
        for index, stage in enumerate(cell.stages)
    ]


def _stages(call: Call) -> list[tuple[Any, Any, Form]]:
    """Each stage's step, step gradient and form."""
    return _describe_stages(call.cell, call.weights[0].w_hh.shape[1], len(call.weights), call.exact)


def _parameters(call: Call) -> Parameters:
    _, w_hh, b_ih, b_hh, _, peephole = zip(*call.weights, strict=True)
    return Parameters(w_hh, *[None if each[0] is None else each for each in (b_ih, b_hh, peephole)])


def _launch_resident(kernel: Any, call: Call, plan: Plan, messages: int, *arguments: Any, formula: Any, form: Form) -> None:
    tiling = plan.tiling
    assert isinstance(tiling, Resident)
    mailboxes = None
    if tiling.blocks > 1:
        count = plan.grid[0] // tiling.blocks * form.directions * tiling.tiles
        mailboxes = call.x.new_zeros(count * 2 * messages * tiling.chunks * CHUNK_WORDS.value, dtype=torch.int32)
    for first_direction in range(0, form.directions, plan.grid[1]):
        sizes = (first_direction, *call.sizes())
        launch(kernel, plan.grid, tiling.warps, tiling.blocks > 1, *sizes, *arguments, mailboxes, formula, _constants(form), _constants(tiling))


def _carriers(call: Call, given: State) -> tuple[State, State]:
    """Two float32 copies of the state, which launches read and write in turn. The first starts as `given`."""
    shape = (len(call.weights), call.sizes()[1], call.weights[0].w_hh.shape[1])
    first, second = (tuple(call.x.new_zeros(shape, dtype=torch.float32) for _ in given) for _ in range(2))
    _copy(first, given)
    return first, second


def _copy(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None and source is not None:
            target.copy_(source.view_as(target))


def _state(call: Call, h: Tensor | None, c: Tensor | None) -> State:
    return (h, c, None)[: CELLS[call.cell].carried]


def run_forward(call: Call, plan: Plan, results: Results) -> None:
    stages, parameters, (steps, batch) = _stages(call), _parameters(call), call.sizes()
    initial, final = _state(call, call.h0, call.c0), _state(call, results.h_n, results.c_n)
    buffers = Outputs(results.y, results.gates, results.cells), Saved(*results[-3:])
    if isinstance(plan.tiling, Resident):
        arguments = project(call), parameters, call.sequences, initial, final, *buffers
        _launch_resident(resident_forward, call, plan, 1, *arguments, formula=stages[0][0], form=stages[0][2])
        return

    def run(step: int, x: Tensor, w_ih: Any, before: State, after: State, formula: Any, form: Form) -> None:
        arguments = x, w_ih, parameters, call.sequences, before, after, *buffers, call.x.shape[-1] if w_ih else 0
        launch(stepwise_forward, plan.grid, plan.tiling.warps, False, step, steps, batch, *arguments, formula, _constants(form), _constants(plan.tiling))

    if steps == 1 and len(stages) == 1:
        run(0, call.x, tuple(each.w_ih for each in call.weights), initial, final, stages[0][0], stages[0][2])
        return
    projected, (before, after) = project(call), _carriers(call, initial)
    for step in range(steps):
        for formula, _, form in stages:
            run(step, projected, None, before, after, formula, form)
            before, after = after, before
    _copy(final, before)


def run_backward(
    call: Call,
    plan: Plan,
    results: Results,
    d_final: tuple[Tensor | None, Tensor | None],
    d_initial: tuple[Tensor | None, Tensor | None],
    gradients: Gradients,
) -> None:
    stages, parameters, (steps, batch) = _stages(call), _parameters(call), call.sizes()
    given, wanted, saved = _state(call, *d_final), _state(call, *d_initial), Saved(*results[-3:])
    if isinstance(plan.tiling, Resident):
        arguments = parameters, call.sequences, given, wanted, saved, gradients
        _launch_resident(resident_backward, call, plan, plan.tiling.blocks, *arguments, formula=stages[0][1], form=stages[0][2])
        return

    def run(step: int, stage: int, after: State, before: State) -> None:
        _, formula, form = stages[stage]
        arguments = parameters, call.sequences, after, before, saved, gradients, formula, _constants(form), _constants(stages[(stage + 1) % len(stages)][2])
        launch(stepwise_backward, plan.grid, plan.tiling.warps, False, step, steps, batch, *arguments, _constants(plan.tiling))

    order = [(step, stage) for step in reversed(range(steps)) for stage in reversed(range(len(stages)))]
    if len(order) == 1 and d_initial[0] is None:
        run(0, 0, given, wanted)
        return
    after, before = _carriers(call, given)
    for step, stage in order + [(-1, len(stages) - 1)] * (d_initial[0] is not None):
        run(step, stage, after, before)
        after, before = before, after
    _copy(wanted, after)
