"""Which way a call would run, and why."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .cell_modules import FusedCell
from .dispatch import KERNELS
from .kernels.call import make_call
from .kernels.device import plan_for
from .kernels.plan import Plan
from .modules import FusedLayer
from .preparation import Options, prepare, prepare_cell


@dataclass(frozen=True, repr=False)
class Explanation:
    path: str  # "resident", "stepwise", "aten" (PyTorch's own operator) or "reference"
    reason: str
    precision: str
    plan: Plan | None = None

    def __repr__(self) -> str:
        summary = f"{self.path} ({self.precision}): {self.reason}"
        return summary if self.plan is None else f"{summary}\n  grid {self.plan.grid}, {self.plan.tiling}"


def explain(
    module: nn.Module,
    input: Any,
    hx: Any = None,
    *,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    trace: bool = False,
) -> Explanation:
    """The path and plan that `module(input, hx, ...)` would take under the current settings. Runs no kernel."""
    with torch.no_grad():
        if isinstance(module, FusedLayer):
            options, weights = module._unpack()
            p = prepare(options, input, hx, weights, lengths, reset, trace)
        elif isinstance(module, FusedCell):
            options, p = Options(module._cell()), prepare_cell(module._cell(), input, hx, module._weights())
        else:
            raise TypeError(f"explain takes one of lstm_triton's layers or cells, got {type(module)}")
    precision = str(p.x.dtype).removeprefix("torch.")
    if p.route.path != KERNELS:
        return Explanation(p.route.path, p.route.reason, precision)
    if p.x.dtype == torch.float32:
        precision = "exact float32" if p.exact else "float32 at TF32 accuracy"
    plan = plan_for(
        make_call(options.cell, p.exact, trace, p.x, None, None, p.sequences, list(p.weights[: options.directions]))
    )
    return Explanation(plan.family, plan.reason, precision, plan)
