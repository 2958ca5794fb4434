"""A stack's forward pass: for each layer, the input's projection and then the time loop.

A small call spends most of its time here and in the backward pass, so both build their arguments as plain tuples,
in the order of the named tuples that the kernels take.
"""

from typing import Any

import torch
from torch import Tensor

from ..call import FULL, Call, Result, Trace
from .addresses import Addresses, address, addresses, all_dense, dense_sequences, further, strided_input
from .buffers import empty_like_rows
from .stack import Stack

NO_SEQUENCES = NOTHING_SAVED = (0, 0, 0, 0)


def forward(stack: Stack, call: Call) -> tuple[Result, list[Tensor | None]]:
    """Also returns what backward needs, as `between_layers` describes it, if the call is differentiable."""
    s, x, steps, batch = call.signature, call.x, call.steps, call.batch
    schedule, stream, rows = stack.schedule(batch), stack.current_stream(stack.device_index), x.numel() // s.features
    x, source = strided_input(x, batch, s.batch_first, stack.input_vector, s.vetted)
    weights, weights_at = all_dense(call.weights, stack.alignment.weights, s.vetted)
    _sequences, sequences_at = (FULL, NO_SEQUENCES) if call.sequences is FULL else dense_sequences(call.sequences)
    if call.states:
        initial, initial_at = all_dense(call.states, stack.alignment.states, s.vetted)
        final = list(map(torch.empty_like, initial))
    else:
        initial_at, final = stack.no_states, [x.new_empty(*each, dtype=s.state_dtype) for each in schedule.state_shapes]
    final_at = tuple(map(address, final))
    kept: list[Any] = [x.new_empty(rows * stack.saved_row_bytes, dtype=torch.uint8)] if s.differentiable else []
    wavefront, masks = schedule.forward_wavefront and schedule.forward_wavefront.within_budget(rows), []
    if not schedule.single_step:  # the layers take turns on these
        words, cleared = (wavefront.scratch_words(rows),) * 2 if wavefront else schedule.forward_scratch
        projected = x.new_empty(rows, stack.projected_row, dtype=s.dtype)
        scratch = x.new_empty(words, dtype=torch.float32) if words else None
        projected_at, scratch_at = projected.data_ptr(), 0 if scratch is None else scratch.data_ptr()

    y: Any = None
    traces: tuple[Trace, ...] = ()
    between_at: tuple[Addresses, ...] = ()  # for a wavefront, from the latest layer down
    for layer in stack.layers:
        # Such a layer's input is not there yet. A relay will write it, and apply the mask that is drawn here.
        is_relayed = wavefront and layer.index % wavefront.layers
        if layer.index:
            x, mask = torch.native_dropout(y, call.dropout, True) if call.dropout else (y, None)
            if kept:
                kept += (y, None, None) if mask is None else (y if stack.reads_output else None, x, mask)
            if is_relayed and (kept or mask is not None):
                between_at = (addresses(kept[-3:] if kept else (None, None, mask)), *between_at)
                masks.append(mask)  # which must outlive the launch
            source = (x.data_ptr(), batch * stack.output_row, stack.output_row)
            initial_at, final_at = (
                further(initial_at, stack.state_strides, batch),
                further(final_at, stack.state_strides, batch),
            )
        if s.packed or layer.gives_batch_first:
            y = empty_like_rows(call.x, stack.output_row, s.dtype, s.batch_first)
        elif not s.is_cell:
            y = x.new_empty(steps, batch, stack.output_row, dtype=s.dtype)
        outputs_at: tuple[int, ...] = (0 if y is None else y.data_ptr(), 0, 0)
        if s.trace:
            gates, others = (each and empty_like_rows(x, each.size, each.dtype, False) for each in stack.outputs[1:])
            traces, outputs_at = (Trace(gates, y, others),), addresses((y, gates, others))
        if not batch:
            continue
        own_weights = layer.pick(weights_at)
        saved_at = layer.saved_addresses(kept[0].data_ptr(), rows) if kept else NOTHING_SAVED
        operands = (own_weights, sequences_at, initial_at, final_at, outputs_at, saved_at)
        if schedule.single_step:
            kernel = schedule.loops.single_step_kernel(x.dtype)
            kernel.launch(schedule.single_step, stream, (batch, layer.features, source, *operands))
            continue
        products = layer.products
        small_rows = rows if rows <= products.most_rows else 0
        if not small_rows and not is_relayed:
            schedule.large_products[layer.index].project(stream, rows, x, layer.w_ih(weights), projected_at)
        if (small_rows or cleared) and not is_relayed:
            clearing = (scratch_at, cleared, wavefront.blank if wavefront else 0)
            arguments: Any = (small_rows, batch, layer.features, source, own_weights, projected_at, clearing)
            products.project_kernel.launch(products.project_grid(small_rows, cleared), stream, arguments)
        arguments = (steps, batch, projected_at, *operands, scratch_at)
        if not wavefront:
            schedule.loops.forward_kernel.launch(schedule.grid, stream, arguments)
        elif layer.index in wavefront.launches:
            wavefront.launch(layer.index, stream, call, rows, weights_at, between_at, arguments)
    return Result(y, final, traces), kept
