"""The ways of running a workload that are timed against each other."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from .. import GRU, use_backend
from ..backend import fused
from ..convert import convert
from ..explanation import prepare_call
from ..runtime.routing import available_route
from .accuracy import evaluate, map_floats, named_floats, tolerance_for, upstream_gradients
from .timing import Step
from .workload import Workload

OURS, TORCH = "lstm_triton", "torch.nn"
OURS_PLAIN, TORCH_LOOP = "lstm_triton, plain call", "torch.nn, Python loop"
TORCH_FLOAT16, TORCH_BY_LAYER = "torch.nn, float16", "torch.nn, layer by layer"
OURS_KERNELS = "lstm_triton, kernels forced"
NO_RESETS, USUAL_GRU = ", no resets", ", usual GRU"


def _output(result: Any) -> Tensor:
    output = result[0] if isinstance(result, tuple) else result
    return output.data if isinstance(output, PackedSequence) else output


def _copy(module: nn.Module) -> nn.Module:
    result = copy.deepcopy(module)
    for each in result.modules():
        if isinstance(each, nn.RNNBase):
            each.flatten_parameters()  # or cuDNN gathers the copied weights on every call
    return result


@dataclass(frozen=True, eq=False)
class Contender:
    """A call. Its steps return what they computed, so that the very work that is timed can be checked."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    same_as: "Contender | None" = None  # whose float64 results this one must match, if not its own

    def evaluate(self) -> dict[str, Tensor]:
        return evaluate(self.module, *self.args, **self.kwargs)

    def tolerance(self) -> float:
        return tolerance_for(self.module, *self.args, **self.kwargs)

    def inference(self) -> Step:
        """In eval mode: in training mode, cuDNN saves its gates for a backward pass even under `no_grad`."""
        module = _copy(self.module).eval()  # a copy, because inference and training steps may take turns
        return torch.no_grad()(lambda: (module(*self.args, **self.kwargs), ()))

    def training(self) -> Step:
        """Forward, then the gradients of the input and of every parameter."""
        module, (given, *rest) = self.module.train(), self.args
        x = (given.data if isinstance(given, PackedSequence) else given).detach().requires_grad_()
        args = (given._replace(data=x) if isinstance(given, PackedSequence) else x, *rest)
        leaves, upstream = [x, *module.parameters()], upstream_gradients([_output(module(*args, **self.kwargs))])

        def step() -> object:
            result = module(*args, **self.kwargs)
            return result, torch.autograd.grad([_output(result)], leaves, upstream)

        return step

    def run(self, step: Step) -> dict[str, Tensor]:
        """The results and gradients of one of this contender's steps, by name."""
        result, gradients = cast(tuple[Any, tuple[Tensor, ...]], step())
        names = [f"gradient of {name}" for name in ("the input", *dict(self.module.named_parameters()))]
        results = {name: each.detach() for name, each in named_floats(result, "result").items()}
        return results | dict(zip(names if gradients else (), gradients, strict=True))

    def in_float64(self, training: bool) -> dict[str, Tensor]:
        """What the training step, or the inference step, should return."""
        twin = Contender(_copy(self.module).double(), map_floats(Tensor.double, self.args), self.kwargs)
        with use_backend("reference"):
            return twin.run(twin.training() if training else twin.inference())


class ByLayer(nn.Module):
    """A stack as one-layer modules, which can reach cuDNN's persistent kernels where the whole stack cannot."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__()
        widths = [workload.input] + [workload.width * (1 + workload.bidirectional)] * (workload.layers - 1)
        self.layers = nn.ModuleList(replace(workload, input=width, layers=1).stock_module(device) for width in widths)

    def forward(self, x: Any, state: Any) -> tuple[Any]:
        for layer in self.layers:
            x = layer(x)[0]
        return (x,)


class ResetLoop(nn.Module):
    """What reinforcement learning code does without `reset`."""

    def __init__(self, rnn: nn.Module) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor, state: Any, reset: Tensor) -> tuple[Tensor, Any]:
        outputs = []
        for step, kept in zip(x.split(1), (~reset[..., None]).to(x.dtype), strict=True):
            y, state = self.rnn(step, tree_map(kept.mul, state))
            outputs.append(y)
        return torch.cat(outputs), state


class OnKernels(Contender):
    """The same call under `use_backend("triton")`."""

    def tolerance(self) -> float:
        with use_backend("triton"):
            return super().tolerance()

    def inference(self) -> Step:
        return use_backend("triton")(super().inference())

    def training(self) -> Step:
        return use_backend("triton")(super().training())


def _passes_over_kernels(ours: Contender) -> bool:
    """Whether the call goes to cuDNN although the kernels could run it."""
    prepared, call = prepare_call(ours.module, *ours.args, **ours.kwargs)
    return prepared.route.backend is not fused and available_route(call.signature).backend is fused


def _our_module(workload: Workload, stock: nn.Module) -> nn.Module:
    if not workload.textbook:
        return convert(_copy(stock))
    w = workload
    ours = GRU(w.input, w.hidden, w.layers, bidirectional=w.bidirectional, reset_after=False)
    ours.to(next(stock.parameters())).load_state_dict(stock.state_dict())
    return ours


def _caveats(workload: Workload) -> str:
    return NO_RESETS * (workload.sequences == "reset") + USUAL_GRU * workload.textbook


def baseline_name(workload: Workload) -> str:
    return TORCH + _caveats(workload)


def contenders(workload: Workload, device: torch.device) -> dict[str, Contender]:
    """torch.nn has no `lengths`, so it gets that input packed; it has no `reset`, so it runs without, and says so."""
    stock, inputs, kind = workload.stock_module(device), workload.inputs(device), workload.sequences
    ours, suffix = _our_module(workload, stock), _caveats(workload)
    baseline = Contender(stock, *inputs.call({"lengths": "packed", "reset": "full"}.get(kind, kind)))
    # Where torch.nn can make the same call, its float64 run serves both: it is leaner than our reference.
    same_as = baseline if kind in ("full", "packed") and not workload.textbook else None
    found = {OURS: Contender(ours, *inputs.call(kind), same_as), baseline_name(workload): baseline}
    if _passes_over_kernels(found[OURS]):
        found[OURS_KERNELS] = OnKernels(ours, *inputs.call(kind), same_as)
    if kind != "full":
        plain = None if workload.textbook else Contender(stock, *inputs.call("full"))
        found[OURS_PLAIN] = Contender(ours, *inputs.call("full"), plain)
    if kind == "reset" and not workload.textbook:
        found[TORCH_LOOP] = Contender(ResetLoop(stock), *inputs.call("reset"), found[OURS])
    if workload.layers > 1:
        found[TORCH_BY_LAYER + suffix] = Contender(ByLayer(workload, device), baseline.args)
    if workload.dtype == "bfloat16":
        found[TORCH_FLOAT16 + suffix] = Contender(_copy(stock).half(), map_floats(Tensor.half, baseline.args))
    return found
