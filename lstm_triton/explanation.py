"""Which way a call would run, and why."""

from collections import Counter
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, overload

import torch
from torch import nn
from torch.nn.utils import parametrize

from .backend import fused
from .call import Call
from .cell_modules import FusedCell, GRUCell, LSTMCell, RNNCell
from .kernels.device import plan_for
from .kernels.plan import Plan
from .modules import FusedLayer
from .observation import Observation, observe
from .recurrent import Decision, Recurrent, is_plain_recurrent
from .runtime import masks
from .runtime.entry import with_batch
from .runtime.preparation import Prepared, prepare
from .torch_internals import has_pre_hooks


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


@dataclass(frozen=True, repr=False)
class LayerExplanation(Explanation):
    """Its path may also be "torch.nn", for a layer that this package does not reach, or "unused"."""

    layer: str = ""  # its name in the model
    shape: str = ""
    calls: int = 0  # of this shape

    def __repr__(self) -> str:
        if not self.calls:
            return f"{self.layer}: {self.path}: {self.reason}"
        shape = self.shape + f", {self.calls} calls" * (self.calls > 1)
        return f"{self.layer} [{shape}]: {self.path} ({self.precision}): {self.reason}"


class ModelExplanation(tuple[LayerExplanation, ...]):
    """A line for each recurrent layer, and for each shape that it was called with."""

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no recurrent layer was found"


def _prepare_call(
    module: Any, input: Any, hx: Any = None, *, lengths: Any = None, reset: Any = None, trace: bool = False
) -> tuple[Prepared, Call]:
    """All that the module's forward pass does before it runs anything."""
    options, weights = module._options_and_weights()
    options, x, packing, states, lengths, reset = with_batch(options, input, hx, lengths, reset)
    if isinstance(module, FusedLayer) and module._mask_rate():
        options, states = masks.add_to(options, x, packing, states, weights, 0.0)  # which draws nothing
    return prepare(options, x, packing, states, weights, False, 0.0, lengths, reset, trace)


prepare_call = torch.no_grad()(_prepare_call)


def describe_shape(call: Call) -> str:
    s = call.signature
    start = f"{s.cell.name}_cell" if s.is_cell else f"{s.cell.name} T={call.steps}"
    extras = {
        f"P={s.width}": s.projected,
        f"layers={s.layers}": s.layers > 1,
        "bidirectional": s.directions > 1,
        "hx": s.stateful,
        "packed" if s.packed else "lengths": s.ragged,
        "reset": s.reset,
        "trace": s.trace,
    }
    return " ".join([f"{start} B={call.batch} I={s.features} H={s.hidden}", *filter(extras.get, extras)])


def _precision(dtype: torch.dtype, exact: bool) -> str:
    name = str(dtype).removeprefix("torch.")
    return name if dtype != torch.float32 else "exact float32" if exact else "float32 at TF32 accuracy"


def _explain_loop(decision: Decision) -> Explanation:
    if (cell := decision.choice.cell) is None:
        reason = decision.choice.reason or "the batch is empty"
        return Explanation("reference", reason, str(decision.dtype).removeprefix("torch."))
    precision = _precision(cell.description.dtype, cell.description.exact)
    return Explanation(cell.plan.family, cell.plan.reason, precision, cell.plan, source=cell.formulas.source)


def _explain_call(prepared: Prepared, call: Call) -> Explanation:
    s, route = call.signature, prepared.route
    precision = str(s.dtype).removeprefix("torch.")
    if route.backend is not fused:
        return Explanation(route.backend.NAME, route.reason, precision)
    plan = plan_for(s, call.batch)
    return Explanation(plan.family, plan.reason, _precision(s.dtype, s.exact), plan)


def _explain_model(seen: Observation) -> ModelExplanation:
    counts = Counter(
        (each.layer, describe_shape(each.call), _explain_call(each.prepared, each.call)) for each in seen.calls
    )
    counts.update((layer, each.shape, _explain_loop(each)) for layer, each in seen.loops)
    lines = [
        LayerExplanation(how.path, how.reason, how.precision, how.plan, layer, shape, count, source=how.source)
        for (layer, shape, how), count in counts.items()
    ]
    for layer, was_called in seen.unreached.items():
        if was_called:
            reason = "its forward does not reach lstm_triton: use convert() or patch()"
            lines.append(LayerExplanation("torch.nn", reason, "", None, layer))
        else:
            lines.append(LayerExplanation("unused", "these inputs did not call it", "", None, layer))
    return ModelExplanation(lines)


def _runs_only_our_forward(module: nn.Module) -> bool:
    """A subclass, a wrapper, a hook or a parametrization may change the call or the module, or never call ours."""
    if not isinstance(module, FusedLayer | FusedCell) or has_pre_hooks(module) or parametrize.is_parametrized(module):
        return False
    return any(module.forward == MethodType(each.forward, module) for each in (FusedLayer, LSTMCell, GRUCell, RNNCell))


@overload
def explain(module: nn.RNNBase | nn.RNNCellBase | Recurrent, *inputs: Any, **keywords: Any) -> Explanation: ...
@overload
def explain(module: nn.Module, *inputs: Any, **keywords: Any) -> Any: ...
def explain(module: nn.Module, *inputs: Any, **keywords: Any) -> Explanation | ModelExplanation:
    """The path and plan that `module(*inputs, **keywords)` takes under the current settings.

    For one of our layers or cells, without pre-hooks or parametrizations, it runs nothing. Any other module is run
    once, and left as it was, and the result has a line for each of its recurrent layers.
    """
    if is_plain_recurrent(module):
        return _explain_loop(module._decide(*inputs, **keywords))
    if _runs_only_our_forward(module):
        return _explain_call(*_prepare_call(module, *inputs, **keywords))
    lines = _explain_model(observe(module, inputs, keywords))
    return lines[0] if isinstance(module, nn.RNNBase | nn.RNNCellBase) and len(lines) == 1 else lines
