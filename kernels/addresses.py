"""From the caller's tensors to addresses that a kernel can trust. The caller keeps a tensor alive until its launch."""

from collections.abc import Iterable, Sequence
from math import gcd

import torch
from torch import Tensor

from ..call import Sequences
from ..torch_internals import is_lazy

address, _is_contiguous = Tensor.data_ptr, Tensor.is_contiguous
Addresses = tuple[int, ...]


def _copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def dense(tensor: Tensor, aligned: bool = True) -> Tensor:
    """The tensor, or a copy if its memory does not hold its values in order, from a multiple of 16 bytes if asked."""
    if not tensor.is_contiguous() or is_lazy(tensor) or (aligned and tensor.data_ptr() & 15):
        return _copy(tensor)
    return tensor


def all_dense(tensors: Sequence[Tensor], aligned: bool, vetted: bool) -> tuple[Sequence[Tensor], Addresses]:
    """`dense` for each, and their addresses. Those `vetted` are known not to be lazy, and are seldom copied."""
    if vetted and all(map(_is_contiguous, tensors)):
        found = tuple(map(address, tensors))
        if not (aligned and gcd(*found) & 15):
            return tensors, found
    tensors = [dense(each, aligned) for each in tensors]
    return tensors, tuple(map(address, tensors))


def addresses(tensors: Iterable[Tensor | None]) -> Addresses:
    """Null for None."""
    return tuple([0 if each is None else each.data_ptr() for each in tensors])


def dense_sequences(sequences: Sequences) -> tuple[Sequences, Addresses]:
    if all([each is None or each.is_contiguous() for each in sequences]):
        return sequences, addresses(sequences)
    return dense_sequences(Sequences._make([each if each is None else each.contiguous() for each in sequences]))


def further(at: Addresses, strides: Sequence[int], count: int) -> Addresses:
    """Each address, `count` strides further on. Null stays null."""
    return tuple([start and start + count * stride for start, stride in zip(at, strides)]) if any(at) else at  # noqa: B905


def strided_input(x: Tensor, batch: int, batch_first: bool, vector: int, vetted: bool) -> tuple[Tensor, Addresses]:
    """x with its `Input`. It is copied only if its features are not adjacent, or its rows not aligned to `vector`."""
    strides = x.stride()
    if strides[-1] == 1 and (vetted or not is_lazy(x)):
        at, outer, inner = x.data_ptr(), strides[0], strides[-2]
        if vector == 1 or not (at & 15 or (outer | inner) % vector):
            if len(strides) == 2:
                return x, (at, batch * inner, inner)
            return x, (at, inner, outer) if batch_first else (at, outer, inner)
    return strided_input(_copy(x), batch, batch_first, 1, True)


def strided_gradient(dy: Tensor, steps: int, batch: int, batch_first: bool) -> tuple[Tensor, Addresses]:
    """dy, with its address and its strides in rows along the steps and the samples. Either may lead in memory."""
    if not dy.is_contiguous() and dy.dim() == 3 and (swapped := dy.transpose(0, 1)).is_contiguous():
        dy, batch_first = swapped, not batch_first
    dy = dense(dy)
    return dy, (dy.data_ptr(), 1, steps) if batch_first else (dy.data_ptr(), batch, 1)
