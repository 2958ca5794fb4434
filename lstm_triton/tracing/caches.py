"""Caches that a step may fill. None may keep a fake tensor of the trace, which the user's program would then get."""

import gc
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

from ..torch_internals import caches_parametrizations

CachedFunction = type(lru_cache(print))


def cached_parametrizations(module: nn.Module) -> dict[str, Tensor]:
    """Under `parametrize.cached()`, the tensors that all steps share. Reading them fills that cache with real ones."""
    if not (caches_parametrizations() and parametrize.is_parametrized(module)):
        return {}
    return {name: getattr(module, name) for name, _ in module.get_submodule("parametrizations").named_children()}


def tensors_in(function: Any) -> set[int]:
    """The ids of those that a `CachedFunction` keeps. Only the garbage collector can list its entries."""
    return {id(each) for each in tree_leaves(gc.get_referents(function)) if isinstance(each, Tensor)}
