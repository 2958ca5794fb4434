"""Which way a call would run, and why."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .backend import fused
from .call import Call
from .cell_modules import FusedCell
from .kernels.device import plan_for
from .kernels.plan import Plan
from .modules import FusedLayer
from .recurrent import Recurrent
from .runtime import masks
from .runtime.entry import with_batch
from .runtime.preparation import Prepared, prepare


@dataclass(frozen=True, repr=False)
class Explanation:
    path: str  # "resident", "streamed", "stepwise", "aten" (PyTorch's own operator) or "reference"
    reason: str
    precision: str
    plan: Plan | None = None
    source: str = field(default="", kw_only=True)  # of the formulas that were generated for a `Recurrent`

    def __repr__(self) -> str:
        summary = f"{self.path} ({self.precision}): {self.reason}"
        return summary if self.plan is None else f"{summary}\n  grid {self.plan.grid}, {self.plan.tiling}"


@torch.no_grad()
def prepare_call(
    module: nn.Module, input: Any, hx: Any = None, *, lengths: Any = None, reset: Any = None, trace: bool = False
) -> tuple[Prepared, Call]:
    """All that the module's forward pass does before it runs anything."""
    if not isinstance(module, FusedLayer | FusedCell):
        raise TypeError(f"explain takes one of lstm_triton's layers or cells, got {type(module)}")
    options, weights = module._options_and_weights()
    options, x, packing, states, lengths, reset = with_batch(options, input, hx, lengths, reset)
    if isinstance(module, FusedLayer) and module._mask_rate():
        options, states = masks.add_to(options, x, packing, states, weights, 0.0)  # which draws nothing
    return prepare(options, x, packing, states, weights, False, 0.0, lengths, reset, trace)


def _precision(dtype: torch.dtype, exact: bool) -> str:
    name = str(dtype).removeprefix("torch.")
    return name if dtype != torch.float32 else "exact float32" if exact else "float32 at TF32 accuracy"


def _explain_recurrent(layer: Recurrent, *inputs: Any, **keywords: Any) -> Explanation:
    arguments = layer._arguments(*inputs, **keywords)
    choice = layer._traces.choose(layer.cell, arguments)[0]
    choice.raise_if_required()
    if (cell := choice.cell) is None:
        precision = str(arguments.states[0].dtype).removeprefix("torch.")
        return Explanation("reference", choice.reason or "the batch is empty", precision)
    precision = _precision(cell.description.dtype, cell.description.exact)
    return Explanation(cell.plan.family, cell.plan.reason, precision, cell.plan, source=cell.formulas.source)


def explain(
    module: nn.Module,
    input: Any,
    hx: Any = None,
    *constants: Any,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    trace: bool = False,
) -> Explanation:
    """The path and plan that `module(input, hx, ...)` would take under the current settings. Runs no kernel."""
    if isinstance(module, Recurrent):
        return _explain_recurrent(module, input, hx, *constants, lengths=lengths, reset=reset)
    prepared, call = prepare_call(module, input, hx, lengths=lengths, reset=reset, trace=trace)
    s, route = call.signature, prepared.route
    precision = str(s.dtype).removeprefix("torch.")
    if route.backend is not fused:
        return Explanation(route.backend.NAME, route.reason, precision)
    plan = plan_for(s, call.batch)
    return Explanation(plan.family, plan.reason, _precision(s.dtype, s.exact), plan)
