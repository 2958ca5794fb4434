"""The ways of running a workload that are timed against each other."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from ..convert import convert
from .accuracy import evaluate
from .timing import Step
from .workload import Workload

OURS, TORCH = "lstm_triton", "torch.nn"
OURS_PLAIN, TORCH_LOOP = "lstm_triton, plain call", "torch.nn, Python loop"
TORCH_FLOAT16, TORCH_BY_LAYER = "torch.nn, float16", "torch.nn, layer by layer"


@dataclass(frozen=True)
class Contender:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def _output(self, *args: Any) -> Tensor:
        result = self.module(*args, **self.kwargs)
        output = result[0] if isinstance(result, tuple) else result
        return output.data if isinstance(output, PackedSequence) else output

    def evaluate(self) -> dict[str, Tensor]:
        return evaluate(self.module, *self.args, **self.kwargs)

    def inference(self) -> Step:
        return torch.no_grad()(lambda: self._output(*self.args))

    def training(self) -> Step:
        """Forward, then the gradients of the input and of every parameter."""
        given, *rest = self.args
        x = (given.data if isinstance(given, PackedSequence) else given).detach().requires_grad_()
        args = (given._replace(data=x) if isinstance(given, PackedSequence) else x, *rest)
        leaves, upstream = [x, *self.module.parameters()], torch.randn_like(self._output(*args))
        return lambda: torch.autograd.grad(self._output(*args), leaves, upstream)


class ByLayer(nn.Module):
    """A stack as one-layer modules, which can reach cuDNN's persistent kernels where the whole stack cannot."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__()
        widths = [workload.input] + [workload.hidden * (1 + workload.bidirectional)] * (workload.layers - 1)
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


def contenders(workload: Workload, device: torch.device) -> dict[str, Contender]:
    """torch.nn has no `lengths`, so it gets that input packed; it has no `reset`, so it runs without."""
    stock, inputs = workload.stock_module(device), workload.inputs(device)
    ours = convert(copy.deepcopy(stock).to(device))
    stock_args = inputs.call({"lengths": "packed", "reset": "full"}.get(workload.sequences, workload.sequences))[0]
    found = {OURS: Contender(ours, *inputs.call(workload.sequences)), TORCH: Contender(stock, stock_args)}
    if workload.sequences != "full":
        found[OURS_PLAIN] = Contender(ours, *inputs.call("full"))
    if workload.sequences == "reset":
        found[TORCH_LOOP] = Contender(ResetLoop(stock), *inputs.call("reset"))
    if workload.layers > 1:
        found[TORCH_BY_LAYER] = Contender(ByLayer(workload, device), stock_args)
    if workload.dtype == "bfloat16":
        found[TORCH_FLOAT16] = contenders(replace(workload, dtype="float16"), device)[TORCH]
    return found
