"""One forward pass of a model, watched for its recurrent calls, and then undone."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from .call import Call
from .recurrent import Decision, Recurrent, is_plain_recurrent
from .restoring import model_kept, random_state_kept
from .runtime import preparation
from .runtime.preparation import Prepared
from .runtime.signatures import Options
from .torch_internals import is_recording_a_cell

# PyTorch's settings that decide how a call runs. A model may change them around one layer.
SETTINGS: tuple[tuple[Any, str], ...] = (
    (torch.backends.cudnn, "enabled"),
    (torch.backends.cudnn.rnn, "fp32_precision"),
    (torch.backends.cuda.matmul, "fp32_precision"),
)


class SeenCall(NamedTuple):
    layer: str  # its name in the model
    options: Options
    prepared: Prepared
    call: Call
    settings: tuple[Any, ...]  # the values of SETTINGS


class Observation(NamedTuple):
    calls: list[SeenCall]  # that reached this package, in their order
    unreached: dict[str, bool]  # each other recurrent layer, and whether it was called
    loops: list[tuple[str, Decision]]  # each call of a `Recurrent`, by its name


def _detached(call: Call) -> Call:
    """Or it would keep all that the model has saved for backward."""
    x, states, weights = call.x.detach(), *([each.detach() for each in group] for group in (call.states, call.weights))
    return call._replace(x=x, states=states, weights=weights, packing=call.packing and call.packing._replace(data=x))


class _Watch:
    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name or type(model).__name__ for name, module in model.named_modules()}
        loops = [module for module in model.modules() if isinstance(module, Recurrent)]
        self.in_loops = {id(module) for each in loops for module in each.cell.modules()}  # a hook would unfuse them
        recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase | nn.RNNCellBase))
        self.layers = [self.names[id(module)] for module in recurrent if id(module) not in self.in_loops]
        self.loops: list[tuple[str, Decision]] = []
        self.owners = {
            id(weight): self.names[id(module)] for module in model.modules() for weight in module.parameters(False)
        }
        self.running, self.called = [self.names[id(model)]], set[str]()
        self.calls: list[SeenCall] = []
        self._prepare, self._thread = preparation.prepare, threading.current_thread()

    def _watches(self, module: nn.Module) -> bool:
        return id(module) in self.names and threading.current_thread() is self._thread

    def enter(self, module: nn.Module, args: Any) -> None:
        if self._watches(module):
            self.running.append(self.names[id(module)])
            self.called.add(self.running[-1])

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._watches(module) and self.running[1:]:
            self.running.pop()

    def loop(self, layer: Recurrent, args: Any, kwargs: Any) -> None:
        if self._watches(layer):
            self.loops.append((self.names[id(layer)], layer._decide(*args, **kwargs)))

    def prepare(self, options: Options, *args: Any, **kwargs: Any) -> tuple[Prepared, Call]:
        prepared, call = self._prepare(options, *args, **kwargs)
        if threading.current_thread() is self._thread and not is_recording_a_cell():
            settings = tuple(getattr(*each) for each in SETTINGS)
            self.calls.append(SeenCall(self._layer(call.weights), options, prepared, _detached(call), settings))
        return prepared, call

    def _layer(self, weights: Sequence[Tensor]) -> str:
        """A call of a function, or of `forward` itself, goes by the owner of its weights."""
        innermost = self.running[-1]
        return innermost if innermost in self.layers else self.owners.get(id(weights[0]), innermost)


def observe(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Observation:
    """Runs `model(*args, **kwargs)` once, eagerly, and leaves the model and the random state as they were."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module and its inputs, got {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("a forward pass would initialise the model's lazy modules: call the model once first")
    watch = _Watch(model)
    with ExitStack() as stack:
        stack.enter_context(random_state_kept())
        stack.enter_context(model_kept(model))
        for module in model.modules():
            if is_plain_recurrent(module):
                stack.enter_context(module.register_forward_pre_hook(watch.loop, with_kwargs=True))
            if id(module) in watch.in_loops:
                continue
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks, and never calls us
                stack.enter_context(module.register_forward_pre_hook(watch.enter, prepend=True))
                stack.enter_context(module.register_forward_hook(watch.leave, always_call=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Replaced for this pass only, so that no other call pays for a hook.
        stack.enter_context(mock.patch.object(preparation, "prepare", watch.prepare))
        model(*args, **kwargs)
    reached = {each.layer for each in watch.calls}
    return Observation(
        watch.calls, {name: name in watch.called for name in watch.layers if name not in reached}, watch.loops
    )
