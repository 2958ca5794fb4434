"""Errors against float64."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from .. import explain, use_backend
from .slices import part_errors

# Relative L2 error, for outputs and every gradient.
TOLERANCES = {"float32": 2e-5, "tf32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}
_RNN_SETTINGS: Any = torch.backends.cudnn.rnn


@contextmanager
def rnn_tf32(enabled: bool) -> Iterator[None]:
    found, _RNN_SETTINGS.fp32_precision = _RNN_SETTINGS.fp32_precision, "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        _RNN_SETTINGS.fp32_precision = found


@contextmanager
def autocast(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    """Without the cache, which would hide the casts that every step of a training loop makes.

    Also without oneDNN: `torch.nn.LSTM` gives it 16 bits under autocast, and raises on a CPU that lacks them.
    """
    onednn: Any = torch.backends.mkldnn
    found, onednn.enabled = onednn.enabled, False
    try:
        with torch.autocast(device_type, dtype, cache_enabled=False):
            yield
    finally:
        onednn.enabled = found


def _pytorch_uses_tf32(module: nn.Module, path: str) -> bool:
    if not next(module.parameters()).is_cuda or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    in_cudnn = path == "aten" and isinstance(module, nn.RNNBase) and torch.backends.cudnn.enabled
    return (_RNN_SETTINGS if in_cudnn else torch.backends.cuda.matmul).fp32_precision == "tf32"


def tolerance_for(module: nn.Module, *args: Any, **kwargs: Any) -> float:
    """For this call of one of our modules, by the precision that it would run in under the current settings."""
    how = explain(module, *args, **kwargs)
    if "float32" not in how.precision:
        return TOLERANCES[how.precision]
    if how.path in ("aten", "reference"):
        return TOLERANCES["tf32" if _pytorch_uses_tf32(module, how.path) else "float32"]
    return TOLERANCES["float32" if "exact" in how.precision else "tf32"]


def relative_error(got: Tensor, want: Tensor) -> float:
    """Infinite where `got` is not finite, or has something where `want` is all zeros."""
    difference = (got.detach().double() - want.detach()).norm()
    return 0.0 if difference == 0 else (difference / want.detach().norm()).nan_to_num(torch.inf, torch.inf).item()


def named_floats(tree: Any, name: str) -> dict[str, Tensor]:
    leaves = tree_flatten_with_path(tree)[0]
    return {name + keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()}


def map_floats(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map_only(Tensor, lambda each: function(each) if each.is_floating_point() else each, tree)


@lru_cache(maxsize=1)  # a call and its reference want the same ones, and a large draw takes a second
def _normals(shapes: tuple[torch.Size, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16() for shape in shapes]


def upstream_gradients(outputs: list[Tensor]) -> list[Tensor]:
    """Random, and the same numbers on every device and in every dtype."""
    drawn = _normals(tuple(each.shape for each in outputs))
    return [values.to(each, copy=True) for values, each in zip(drawn, outputs, strict=True)]


def evaluate(module: nn.Module, *args: Any, gradient_scale: float = 1.0, **kwargs: Any) -> dict[str, Tensor]:
    """Every result, and every gradient for the same random upstream gradients, by name."""
    args = map_floats(lambda each: each.detach().requires_grad_(), args)
    results = named_floats(module(*args, **kwargs), "result")
    outputs = [each for each in results.values() if each.requires_grad]
    upstream = [each.mul_(gradient_scale) for each in upstream_gradients(outputs)]
    inputs = named_floats(args, "argument") | {name: p for name, p in module.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(outputs, list(inputs.values()), upstream, materialize_grads=True)
    named = {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {name: each.detach() for name, each in results.items()} | named


def evaluate_in_float64(module: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    with use_backend("reference"):
        return evaluate(copy.deepcopy(module).double(), *map_floats(Tensor.double, args), **kwargs)


def errors(got: dict[str, Tensor], want: dict[str, Tensor]) -> dict[str, float]:
    if (shapes := [each.shape for each in got.values()]) != [each.shape for each in want.values()]:
        raise AssertionError(f"results of shapes {shapes} do not match the reference's")
    return {name: relative_error(a, b) for (name, a), b in zip(got.items(), want.values(), strict=True)}


def faults(got: dict[str, Tensor], want: dict[str, Tensor], limit: float) -> list[str]:
    """A line for each tensor that errs by more than `limit`, as a whole or in one gate, unit, sample or step."""
    found = []
    for (name, whole), tensor, wanted_name in zip(errors(got, want).items(), got.values(), want, strict=True):
        if not whole <= limit:
            found.append(f"{name}: error {whole:.1e}, limit {limit:.0e}")
        elif over := [part for part in part_errors(wanted_name, tensor, want) if not part.error <= part.slack * limit]:
            where, error, slack = max(over, key=lambda part: part.error)
            found.append(f"{name}, {where}: error {error:.1e}, limit {slack * limit:.1e}")
    return found
