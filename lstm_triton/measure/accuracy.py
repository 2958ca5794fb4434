"""Errors against float64."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from ..dispatch import rnn_settings, use_backend

# Relative L2 error, for outputs and every gradient.
TOLERANCES = {"float32": 2e-5, "tf32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}


@contextmanager
def rnn_tf32(enabled: bool) -> Iterator[None]:
    found, rnn_settings.fp32_precision = rnn_settings.fp32_precision, "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        rnn_settings.fp32_precision = found


def relative_error(got: Tensor, want: Tensor) -> float:
    """Infinite where `got` is not finite, or has something where `want` is all zeros."""
    difference = (got.detach().double() - want.detach()).norm()
    return 0.0 if difference == 0 else (difference / want.detach().norm()).nan_to_num(torch.inf, torch.inf).item()


def _floats(tree: Any, name: str) -> dict[str, Tensor]:
    leaves = tree_flatten_with_path(tree)[0]
    return {name + keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()}


def _map_floats(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map_only(Tensor, lambda each: function(each) if each.is_floating_point() else each, tree)


def evaluate(module: nn.Module, *args: Any, gradient_scale: float = 1.0, **kwargs: Any) -> dict[str, Tensor]:
    """Every result, and every gradient for the same random upstream gradients, by name."""
    args = _map_floats(lambda each: each.detach().requires_grad_(), args)
    results = _floats(module(*args, **kwargs), "result")
    outputs = [each for each in results.values() if each.requires_grad]
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    upstream = [  # exact in every dtype
        torch.randn(each.shape, generator=generator, device=each.device).bfloat16().to(each.dtype) * gradient_scale
        for each in outputs
    ]
    inputs = _floats(args, "argument") | {name: p for name, p in module.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(outputs, list(inputs.values()), upstream, materialize_grads=True)
    named = {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {name: each.detach() for name, each in results.items()} | named


def evaluate_in_float64(module: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    with use_backend("reference"):
        return evaluate(copy.deepcopy(module).double(), *_map_floats(Tensor.double, args), **kwargs)


def errors(got: dict[str, Tensor], want: dict[str, Tensor]) -> dict[str, float]:
    if (shapes := [each.shape for each in got.values()]) != [each.shape for each in want.values()]:
        raise AssertionError(f"results of shapes {shapes} do not match the reference's")
    return {name: relative_error(a, b) for (name, a), b in zip(got.items(), want.values(), strict=True)}
