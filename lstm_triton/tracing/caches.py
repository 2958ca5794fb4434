"""Caches that a step may fill. None may keep a fake tensor of the trace, which the user's program would then get."""

import gc
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

CachedFunction = type(lru_cache(print))
# A scope, and its variables that change on entering or leaving `parametrize.cached()`.
PARAMETRIZE_STATE = vars(parametrize), ("_cache_enabled", "_cache")


def cached_parametrizations(module: nn.Module) -> dict[str, Tensor]:
    """Under `parametrize.cached()`, the tensors that all steps share. Reading them fills that cache with real ones."""
    if not (vars(parametrize)["_cache_enabled"] and parametrize.is_parametrized(module)):
        return {}
    return {name: getattr(module, name) for name, _ in module.get_submodule("parametrizations").named_children()}


def tensors_in(function: Any) -> set[int]:
    """The ids of those that a `CachedFunction` keeps. Only the garbage collector can list its entries."""
    return {id(each) for each in tree_leaves(gc.get_referents(function)) if isinstance(each, Tensor)}
