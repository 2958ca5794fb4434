"""The memory that a raw address may reach: the storage of the live CPU tensor that holds it.

Whoever passes an address to a launch must keep its tensor alive, so the tensor is in reach of a calling frame.
"""

import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

Span = tuple[int, int]  # the first address, and the one after the last

DEPTH = 5  # references from a frame's variable to a tensor
LARGEST_OBJECT = 512  # references in one object; a larger one is a cache or a registry, not a call's argument
_OPAQUE = (type, ModuleType, FunctionType, CodeType, FrameType, str, int, float)


def span_of(tensor: torch.Tensor) -> Span | None:
    """None for a tensor without memory of its own on the CPU: a fake, meta, sparse, zero or wrapper tensor."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu:
            return None
        try:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
        except RuntimeError:  # torch.func's wrappers and sparse tensors are of the plain type
            return None
    return (start, start + storage.nbytes()) if start else None


def _variables(frame: FrameType) -> list[Any]:
    snapshot = frame.f_locals
    values = list(snapshot.values())
    # Before Python 3.13 a function's frame keeps this dict, and so a tensor that the function goes on to delete.
    # With more references than the frame's and these two, the function called locals() and still uses the result.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return values


def _tensors_in_reach(frame: FrameType | None) -> Iterator[torch.Tensor]:
    """Those of the nearest frames first."""
    searched: dict[int, int] = {}  # to what depth, by the object's id
    while frame is not None:
        level = _variables(frame)
        for depth in range(DEPTH, -1, -1):
            below = []
            for value in level:
                kind = type(value)  # isinstance would wake lazy proxies
                if issubclass(kind, _OPAQUE) or searched.get(id(value), -1) >= depth:
                    continue
                searched[id(value)] = depth
                if issubclass(kind, torch.Tensor):
                    yield value
                elif depth and len(parts := gc.get_referents(value)) <= LARGEST_OBJECT:
                    below += parts
            level = below
        frame = frame.f_back


def spans_holding(addresses: Iterable[int]) -> dict[int, Span]:
    """Each address's storage. A null address, and one that no tensor in reach holds, is left out."""
    missing, found = set(addresses) - {0}, {}
    if not missing:
        return found
    for tensor in _tensors_in_reach(sys._getframe(1)):
        if span := span_of(tensor):
            found |= {address: span for address in missing if span[0] <= address < span[1]}
            missing -= found.keys()
            if not missing:
                break
    return found
