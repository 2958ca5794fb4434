"""A stack's two passes as opaque operators, for torch.compile, torch.export, dispatch modes and tensor subclasses.

An operator takes and returns only flat values, so this file alone knows their positions. It cannot return None, so an
absent result crosses it as an empty vector. It chooses its backend when it runs: a saved program works on any device.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import fused, reference
from ..call import FULL, Call, Downstream, KernelError, Needs, Result, Sequences, Trace, Upstream
from ..definitions import CELLS
from ..kernels.buffers import Between, empty_like_rows, output_buffers, saved_row_bytes
from ..torch_internals import below_autograd, is_certain, transforms_active
from . import autograd, passes
from .routing import available_route
from .signatures import describe, make_options

# Stored programs hold these schemas: add an argument only at the end, and with a default.
_CALL = (
    "str backend, str cell, int directions, int weight_count, bool batch_first, bool is_cell, ScalarType? autocast, "
    "bool exact, bool trace, Tensor x, Tensor[] states, Tensor[] weights, "
    "Tensor? lengths, Tensor? offsets, Tensor? order, Tensor? reset"
)
_GRADIENTS = "Tensor? y, Tensor?[] kept, Tensor? dy, Tensor?[] d_states, Tensor? d_other_states, bool[] needs"
library = torch.library.Library("lstm_triton", "DEF")
library.define(f"stack_forward(bool save, {_CALL}) -> Tensor[]")
library.define(f"stack_backward({_GRADIENTS}, float dropout, {_CALL}) -> Tensor[]")


def _flatten(call: Call) -> tuple[Any, ...]:
    s = call.signature
    options = s.cell.name, s.directions, len(s.weight_names), s.batch_first, s.is_cell
    autocast = None if s.dtype == s.state_dtype else s.dtype
    return (
        s.backend,
        *options,
        autocast,
        s.exact,
        s.trace,
        call.x,
        list(call.states),
        list(call.weights),
        *call.sequences,
    )


def unflatten(differentiable: bool, *arguments: Any) -> Call:
    backend, cell, directions, count, batch_first, is_cell, autocast, exact, trace, x, states, weights, *rest = (
        arguments
    )
    options = make_options(CELLS[cell], directions, count, batch_first, is_cell)
    sequences = FULL if all(each is None for each in rest) else Sequences(*rest)
    packed = sequences.offsets is not None
    if packed:
        steps, batch = sequences.offsets.shape[0], sequences.lengths.shape[0]
    else:
        steps, batch = options.sizes(x.shape)
    signature = describe(
        options,
        x,
        states,
        weights,
        backend=backend,
        autocast=autocast,
        exact=exact,
        packed=packed,
        ragged=sequences.lengths is not None,
        reset=sequences.reset is not None,
        trace=trace,
        differentiable=differentiable,
        steps=steps,
    )
    return Call(signature, x, states, weights, sequences, steps, batch)


def fill_absent(tensors: Iterable[Tensor | None], like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if each is None else each for each in tensors]


def restore_absent(tensors: Sequence[Tensor]) -> list[Any]:
    return [None if each.dim() == 1 and is_certain(each.shape[0] == 0) else each for each in tensors]


def _flat_results(call: Call, result: Result, kept: Sequence[Tensor | None]) -> list[Tensor]:
    gates, _, other_states = result.traces[0] if result.traces else (None, None, None)
    return fill_absent([result.y, gates, other_states, *result.states, *kept], call.x)


def _empty_results(call: Call) -> list[Tensor]:
    """As the kernels lay them out. A call with a trace is a single time-major layer."""
    s, x = call.signature, call.x
    y, gates, other_states = (
        each and empty_like_rows(x, each.size, each.dtype, s.batch_first) for each in output_buffers(s)
    )
    kept: list[Tensor | None] = []
    if s.differentiable:
        kept.append(x.new_empty(x.numel() // s.features * saved_row_bytes(s), dtype=torch.uint8))
        for _ in range(s.layers - 1):
            kept += Between(y.new_empty((y.transpose(0, 1) if s.batch_first else y).shape), None, None)
    states = [x.new_empty(shape, dtype=s.state_dtype) for shape in s.state_shapes(call.batch)]
    return _flat_results(call, Result(y, states, [Trace(gates, y, other_states)]), kept)


def _empty_gradients(call: Call, needs: Needs) -> list[Tensor]:
    s, x = call.signature, call.x
    dx = empty_like_rows(x, s.features, x.dtype, s.batch_first) if needs.x else None
    d_states = [each.new_empty(each.shape) if needs.states else None for each in call.states]
    return fill_absent([dx, *d_states, *[each.new_empty(each.shape) for each in call.weights if needs.weights]], x)


def _laid_out(found: Sequence[Tensor], empty: Sequence[Tensor]) -> list[Tensor]:
    """A compiler relies on the strides that the fake gave. What is not found is zeros, so that results repeat."""
    return [target.copy_(found[k]) if k < len(found) else target.zero_() for k, target in enumerate(empty)]


def _forward(save: bool, *arguments: Any) -> list[Tensor]:
    call = unflatten(save, *arguments)
    if available_route(call.signature).backend is fused:
        try:
            return _flat_results(call, *fused.forward(call))
        except KernelError as error:
            fused.give_up(call.signature, error)
    return _laid_out(_flat_results(call, passes.stand_in(call).run(call), ()), _empty_results(call))


def _backward(y: Any, kept: Any, dy: Any, d_states: Any, d_others: Any, wanted: Any, dropout: float, *rest: Any) -> Any:
    call, needs = unflatten(True, *rest)._replace(dropout=dropout), Needs(*wanted)
    on_kernels = bool(kept) and available_route(call.signature).backend is fused
    found = passes.backward(call, y, kept, Upstream(dy, d_states, d_others), needs, on_kernels)
    flat = fill_absent([found.x, *found.states, *found.weights], call.x)
    is_as_faked = on_kernels and call.batch and fused.has_backward(call.signature)
    return flat if is_as_faked else _laid_out(flat, _empty_gradients(call, needs))


def _forward_fake(save: bool, *arguments: Any) -> list[Tensor]:
    return _empty_results(unflatten(save, *arguments))


def _backward_fake(y: Any, kept: Any, dy: Any, d_states: Any, d_others: Any, wanted: Any, _: float, *rest: Any) -> Any:
    return _empty_gradients(unflatten(True, *rest), Needs(*wanted))


def _call_forward(call: Call, save: bool) -> tuple[Result, list[Tensor | None]]:
    flat = restore_absent(torch.ops.lstm_triton.stack_forward(save, *_flatten(call)))
    (y, gates, other_states), first_kept = flat[:3], 3 + call.signature.cell.states
    return Result(y, flat[3:first_kept], [Trace(gates, y, other_states)] if call.signature.trace else ()), flat[
        first_kept:
    ]


def _differentiable_forward(save: bool, *arguments: Any) -> list[Tensor]:
    call, kept = unflatten(save, *arguments), []

    def below(call: Call) -> tuple[Result, list[Tensor | None]]:
        with below_autograd():
            result, found = _call_forward(call, save)
        kept.extend(found)
        return result, found

    if transforms_active():  # on an exported program, which has no module left to choose the reference
        unused = _empty_results(call)[3 + call.signature.cell.states :]
        return _flat_results(call, reference.run(call), unused)
    if torch.is_grad_enabled() and any(each.requires_grad for each in (call.x, *call.states, *call.weights)):
        result = autograd.apply(call, below, backward)
    else:
        result = below(call)[0]
    flat = _flat_results(call, result, kept)
    kept.clear()
    return flat


for _name, _real, _fake in (("stack_forward", _forward, _forward_fake), ("stack_backward", _backward, _backward_fake)):
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lstm_triton::{_name}", _fake, lib=library)
library.impl("stack_forward", _differentiable_forward, "Autograd")


def run(call: Call, save: bool) -> Result:
    """`save` keeps what the kernels' backward pass needs. Without it, backward runs forward again."""
    return _call_forward(call, save)[0]


def backward(call: Call, y: Tensor | None, kept: autograd.Kept, upstream: Upstream, needs: Needs) -> Downstream:
    gradients = y, list(kept), upstream.y, list(upstream.states), upstream.other_states, list(needs)
    dx, *rest = restore_absent(torch.ops.lstm_triton.stack_backward(*gradients, call.dropout, *_flatten(call)))
    return Downstream(dx, rest[: len(call.states)], rest[len(call.states) :])
