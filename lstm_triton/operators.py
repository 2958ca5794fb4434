"""A layer's two passes as opaque operators, for torch.compile, torch.export and dispatch modes.

An operator cannot return None, so an absent result crosses it as an empty vector.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import passes
from .kernels.arguments import Sequences
from .kernels.call import Call, Downstream, Needs, Results, Upstream, Weights, allocate_results, make_call
from .kernels.spec import CELLS

_CALL = (
    "str cell, bool exact, bool trace, Tensor x, Tensor? h0, Tensor? c0, "
    "Tensor? lengths, Tensor? offsets, Tensor? reset, Tensor?[] weights"
)
library = torch.library.Library("lstm_triton", "DEF")
library.define(f"layer_forward(str path, bool save, {_CALL}) -> Tensor[]")
library.define(f"layer_backward(str path, Tensor?[] results, Tensor?[] upstream, bool[] needs, {_CALL}) -> Tensor[]")


def flatten_call(call: Call) -> tuple[Any, ...]:
    return *call[:6], *call.sequences, [tensor for each in call.weights for tensor in each]


def unflatten_call(*arguments: Any) -> Call:
    cell, exact, trace, x, h0, c0, lengths, offsets, reset, flat = arguments
    size = len(Weights._fields)
    weights = [Weights(*flat[start : start + size]) for start in range(0, len(flat), size)]
    return make_call(cell, exact, trace, x, h0, c0, Sequences(lengths, offsets, reset), weights)


def fill_absent(tensors: Iterable[Tensor | None], like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if each is None else each.contiguous() for each in tensors]


def _restore_absent(tensors: Sequence[Tensor]) -> list[Any]:
    return [None if each.dim() == 1 and each.shape[0] == 0 else each for each in tensors]


def _forward(path: str, save: bool, *arguments: Any) -> list[Tensor]:
    call = unflatten_call(*arguments)
    return fill_absent(passes.forward(path, call, save), call.x)


def _forward_fake(path: str, save: bool, *arguments: Any) -> list[Tensor]:
    call = unflatten_call(*arguments)
    return fill_absent(allocate_results(call, save), call.x)


def _backward(path: str, results: list[Any], upstream: list[Any], needs: list[bool], *arguments: Any) -> list[Tensor]:
    call = unflatten_call(*arguments)
    *singles, matrices = passes.backward(path, call, Results(*results), Upstream(*upstream), Needs(*needs))
    return fill_absent([*singles, *matrices], call.x)


def _backward_fake(
    path: str, results: list[Any], upstream: list[Any], needs: list[bool], *arguments: Any
) -> list[Tensor]:
    call = unflatten_call(*arguments)
    like = [tensor if needed else None for tensor, needed in zip((call.x, call.h0, call.c0), needs, strict=False)]
    vectors, matrices = None, []
    if Needs(*needs).weights:
        matrices = [each for weights in call.weights for each in (weights.w_ih, weights.w_hh)]
        if call.has_vectors:
            vectors = call.x.new_empty(len(call.weights) * CELLS[call.cell].vectors * call.hidden)
    return fill_absent([None if t is None else t.new_empty(t.shape) for t in (*like, vectors, *matrices)], call.x)


for _name, _real, _fake in (("layer_forward", _forward, _forward_fake), ("layer_backward", _backward, _backward_fake)):
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lstm_triton::{_name}", _fake, lib=library)


def forward(path: str, call: Call, save: bool) -> Results:
    return Results(*_restore_absent(torch.ops.lstm_triton.layer_forward(path, save, *flatten_call(call))))


def backward(path: str, call: Call, results: Results, upstream: Upstream, needs: Needs) -> Downstream:
    flat = torch.ops.lstm_triton.layer_backward(path, list(results), list(upstream), list(needs), *flatten_call(call))
    x, h0, c0, vectors, *matrices = _restore_absent(flat)
    return Downstream(x, h0, c0, vectors, matrices)
