"""Which way a call would run, and why."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .backend import fused
from .call import Call
from .cell_modules import FusedCell
from .kernels.device import plan_for
from .kernels.plan import Plan
from .modules import FusedLayer
from .runtime.entry import with_batch
from .runtime.preparation import Prepared, prepare


@dataclass(frozen=True, repr=False)
class Explanation:
    path: str  # "resident", "streamed", "stepwise", "aten" (PyTorch's own operator) or "reference"
    reason: str
    precision: str
    plan: Plan | None = None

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
    return prepare(options, x, packing, states, weights, False, 0.0, lengths, reset, trace)


def explain(
    module: nn.Module,
    input: Tensor | PackedSequence,
    hx: Any = None,
    *,
    lengths: Tensor | None = None,
    reset: Tensor | None = None,
    trace: bool = False,
) -> Explanation:
    """The path and plan that `module(input, hx, ...)` would take under the current settings. Runs no kernel."""
    prepared, call = prepare_call(module, input, hx, lengths=lengths, reset=reset, trace=trace)
    s, route = call.signature, prepared.route
    precision = str(s.dtype).removeprefix("torch.")
    if route.backend is not fused:
        return Explanation(route.backend.NAME, route.reason, precision)
    if s.dtype == torch.float32:
        precision = "exact float32" if s.exact else "float32 at TF32 accuracy"
    plan = plan_for(s, call.batch)
    return Explanation(plan.family, plan.reason, precision, plan)
