"""Undoing what a forward pass does to a model and to the random state."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .torch_internals import buffer_slots

_PLAIN = (Tensor, nn.Parameter)


@contextmanager
def random_state_kept() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)


@contextmanager
def _values_kept(tensor: Tensor) -> Iterator[None]:
    """It writes through `data`, unseen by autograd, which may have saved the tensor for a backward pass to come."""
    copy = tensor.detach().to("cpu", copy=True)  # the GPU may have no room for a second model
    try:
        yield
    finally:
        if tensor.shape == copy.shape:
            if not torch.equal(tensor.detach().cpu(), copy):
                tensor.data.copy_(copy)
        elif not isinstance(tensor, nn.Parameter):  # whose shape changes when a wrapper gathers its shards
            tensor.data = copy.to(tensor.device)


@contextmanager
def _entries_kept(table: dict[Any, Any] | set[Any]) -> Iterator[None]:
    copy: Any = table.copy()
    try:
        yield
    finally:
        table.clear()
        table.update(copy)


@contextmanager
def _attributes_kept(module: nn.Module) -> Iterator[None]:
    """A module lists its parameters, buffers, submodules and hooks in dictionaries and sets."""
    buffers = dict(buffer_slots(module).items())
    with ExitStack() as stack:
        for each in (vars(module), *vars(module).values()):
            if isinstance(each, dict | set) and type(each).__module__ in ("builtins", "collections"):
                stack.enter_context(_entries_kept(each))
        try:
            yield
        finally:
            for name, buffer in buffers.items():  # a scripted module has them elsewhere
                buffer_slots(module)[name] = buffer


def _reshard(model: nn.Module) -> None:
    """Until backward, `fully_shard` leaves gathered copies in place of the parameters that an optimizer must get."""
    for module in model.modules():
        if any(each.__name__ == "FSDPModule" for each in type(module).__mro__):  # importing it takes a second
            module.reshard()  # type: ignore[operator]


@contextmanager
def model_kept(model: nn.Module) -> Iterator[None]:
    """A forward pass may update running statistics or a codebook, store a state, clip weights, or build a layer."""
    _reshard(model)
    with ExitStack() as stack:
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_meta:
                stack.enter_context(_values_kept(tensor))
        for module in model.modules():
            stack.enter_context(_attributes_kept(module))
        stack.callback(_reshard, model)
        yield
