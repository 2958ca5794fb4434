"""A stack's backward pass: for each layer from the top, the time loop and then the products.

Saved-tensor hooks may have moved whatever forward kept, so every address is read again.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from ..call import FULL, Call, Downstream, Needs, Upstream
from .addresses import address, addresses, all_dense, dense, dense_sequences, further, strided_gradient, strided_input
from .buffers import between_layers, empty_like_rows
from .forward_pass import NO_SEQUENCES
from .products.large import LayerTensors
from .stack import Stack

_bytes_of = attrgetter("nbytes")
_dropout_backward = torch.ops.aten.native_dropout_backward.default


def backward(stack: Stack, call: Call, y: Any, kept: Sequence[Any], upstream: Upstream, needs: Needs) -> Downstream:
    """`y` is the call's output, if `reads_output` says so."""
    s, x, steps, batch, alignment = call.signature, call.x, call.steps, call.batch, stack.alignment
    if list(map(_bytes_of, call.weights)) != stack.weight_bytes or call.weights[0].get_device() != x.get_device():
        raise RuntimeError("the weights' type, size or device changed between the forward and the backward pass")
    if not batch:
        return _empty_gradients(call, needs)
    schedule, stream, rows = stack.schedule(batch), stack.current_stream(stack.device_index), x.numel() // s.features
    weights, weights_at = all_dense(call.weights, alignment.weights, s.vetted)
    _sequences, sequences_at = (FULL, NO_SEQUENCES) if call.sequences is FULL else dense_sequences(call.sequences)
    initial, initial_at = all_dense(call.states, alignment.states, s.vetted) if call.states else ((), stack.no_states)
    saved, between = dense(kept[0]), between_layers(kept) if s.layers > 1 else ()
    if y is not None:
        y = dense(y.transpose(0, 1) if s.batch_first else y)

    dy, dy_at = (None, (0, 0, 0)) if upstream.y is None else strided_gradient(upstream.y, steps, batch, s.batch_first)
    d_final = [each if each is None else dense(each, alignment.states) for each in upstream.states]
    d_traced = None if upstream.other_states is None else dense(upstream.other_states)
    d_initial = list(map(torch.empty_like, initial)) if needs.states else ()
    d_weights = list(map(torch.empty_like, weights)) if needs.weights else ()
    d_final_at, d_initial_at = addresses(d_final), tuple(map(address, d_initial)) or stack.no_states
    d_weights_at = tuple(map(address, d_weights)) or stack.no_weights

    # The layers take turns on these.
    wavefront = schedule.backward_wavefront and schedule.backward_wavefront.within_budget(rows)
    vector_words = schedule.vector_words if needs.weights else 0
    words, cleared = (wavefront.scratch_words(rows), 0) if wavefront else schedule.backward_scratch
    d_pre = x.new_empty(rows, stack.slots_row, dtype=s.dtype)
    d_projection = x.new_empty(rows, stack.output_row, dtype=s.dtype) if s.projected else None
    scratch = x.new_empty(words + vector_words * (wavefront.layers if wavefront else 1), dtype=torch.float32)
    scratch_at = scratch.data_ptr()
    buffers_at = (*addresses((d_traced, d_pre, d_projection)), vector_words and scratch_at + 4 * words)
    if cleared:
        stack.layers[-1].products.clear(stream, scratch_at, cleared, 0)

    for layer in reversed(stack.layers):
        index, products, own_weights = layer.index, layer.products, layer.pick(weights_at)
        saved_at, gradients_at = layer.saved_addresses(saved.data_ptr(), rows), dy_at + buffers_at
        states_at = (d_final_at, d_initial_at)
        if index:
            states_at = tuple([further(each, stack.state_strides, index * batch) for each in states_at])  # type: ignore[assignment]
        arguments: Any = (steps, batch, own_weights, sequences_at, *states_at, saved_at, gradients_at, scratch_at)
        is_relayed = wavefront and index % wavefront.layers  # a relay has found the gradient of its input
        if not wavefront:
            schedule.loops.backward_kernel.launch(schedule.grid, stream, arguments)
        else:
            if index in wavefront.launches:
                if words:
                    products.clear(stream, scratch_at, words, wavefront.blank)
                masks = [dense(each.mask) for each in reversed(between[:index])] if call.dropout else []
                between_at = tuple([(0, 0, each.data_ptr()) for each in masks])
                wavefront.launch(index, stream, call, rows, weights_at, between_at, arguments)
            gradients_at = wavefront.gradients_of(index, gradients_at, scratch_at, rows)

        if index:
            below = between[index - 1]
            given = dense(below.y if below.mask is None else below.x)
            source: Any = (given.data_ptr(), batch * stack.output_row, stack.output_row)
            dx: Any = None if is_relayed else torch.empty_like(given)
        else:
            given, source = strided_input(x, batch, s.batch_first, stack.input_vector, s.vetted)
            dx = empty_like_rows(x, s.features, x.dtype, s.batch_first) if needs.x else None
        small_rows, to_clear = rows if rows <= products.most_rows else 0, cleared if index else 0
        y_at = 0 if y is None else y.data_ptr()
        if not small_rows:
            d_matrices = d_weights and layer.matrices(d_weights)
            tensors = LayerTensors(given, initial[0] if initial else None, layer.w_ih(weights), d_matrices, dx)
            schedule.large_products[index].find_gradients(stream, call, rows, tensors, y_at, saved_at, gradients_at)
        if small_rows or vector_words or to_clear:
            sizes = (small_rows, batch, schedule.vector_rows, layer.features)
            first_state_at = initial_at[0] and initial_at[0] + index * batch * stack.state_strides[0]
            arguments = (source, own_weights, sequences_at, first_state_at, y_at, saved_at)
            targets = (layer.pick(d_weights_at), 0 if dx is None else dx.data_ptr(), (scratch_at, to_clear, 0))
            grid = products.gradients_grid(small_rows, to_clear)
            products.gradients_kernel.launch(grid, stream, (*sizes, *arguments, gradients_at, *targets))

        if index:
            y = None if not stack.reads_output else given if below.mask is None else dense(below.y)
        if index and not is_relayed:
            dy = dx if below.mask is None else _dropout_backward(dx, below.mask, call.dropout_scale).contiguous()
            dy_at = (dy.data_ptr(), batch, 1)
    return Downstream(dx, d_initial or (None,) * len(call.states), d_weights)


def _empty_gradients(call: Call, needs: Needs) -> Downstream:
    d_states = [torch.empty_like(each) if needs.states else None for each in call.states]
    d_weights = [each.new_zeros(each.shape) for each in call.weights if needs.weights]
    return Downstream(torch.empty_like(call.x) if needs.x else None, d_states, d_weights)
