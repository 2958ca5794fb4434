"""Running a prepared call layer by layer, and shaping the results as `torch.nn` does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import aten, autograd, onnx, projection, reference
from .dispatch import ATEN, ONNX, Route
from .kernels.call import Call, Results, Weights, make_call
from .kernels.spec import CELLS
from .preparation import Options, Prepared, prepare, prepare_cell


def _without_autocast(p: Prepared) -> AbstractContextManager[Any]:
    """The tensors are cast already, and autocast would run cuDNN in float16 whatever the user asked for."""
    if p.route.opaque or p.x.is_meta or not torch._C._is_any_autocast_enabled():
        return nullcontext()
    return torch.autocast(p.x.device.type, enabled=False)


def _run_layer(way: Route, call: Call) -> Results:
    if way.opaque:
        return autograd.layer(way.path, call) if call.weights[0].w_hr is None else projection.layer(way.path, call)
    return (onnx if way.path == ONNX else aten if way.path == ATEN else reference).layer(call)


def _run_layers(options: Options, p: Prepared, trace: bool) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    cell, x, directions = CELLS[options.cell], p.x, options.directions
    lengths, offsets, _ = p.sequences
    if lengths is not None and offsets is None:  # padding may hold NaN, which would reach W_ih's gradient
        x = torch.where(reference.within(lengths, x.shape[0]), x, 0)
    layers = len(p.weights) // directions
    initial = [(each,) if layers == 1 else each.split(directions) for each in p.states]
    results: list[Any] = []
    for index in range(layers):
        if index and options.dropout and options.training:
            x = torch.nn.functional.dropout(x, options.dropout)
        h0, c0, *_ = *[each[index] for each in initial], None, None
        weights = p.weights[index * directions : (index + 1) * directions]
        call = make_call(options.cell, p.exact, trace, x.contiguous(), h0, c0, p.sequences, weights)
        results.append(_run_layer(p.route, call))
        x = results[-1].y
    by_state = [[each.h_n for each in results], [each.c_n for each in results]][: len(cell.state_names)]
    finals = [each[0] if layers == 1 else torch.cat(each) for each in by_state]
    return x, finals, _collect_trace(options, results) if trace else {}


def _collect_trace(options: Options, results: list[Any]) -> dict[str, Tensor]:
    """Each is [layers * directions, ..., width]."""

    def by_layer(buffers: list[Tensor]) -> Tensor:
        return torch.stack([part for buffer in buffers for part in buffer.chunk(options.directions, -1)])

    cell = CELLS[options.cell]
    gates = by_layer([each.gates for each in results]).detach().chunk(cell.gates, -1)
    trace = {**dict(zip(cell.gate_names, gates, strict=True)), "h": by_layer([each.y for each in results])}
    if "c" in cell.state_names:
        trace["c"] = by_layer([each.cells for each in results])
    return trace


def _run_stock(
    options: Options, p: Prepared, batch_sizes: Tensor | None
) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    states, first = p.states, p.weights[0]
    if not states:
        batch: Any = p.x.shape[1] if batch_sizes is None else batch_sizes[0]  # an int would be fixed in a trace
        widths = (first.w_hh.shape[1], first.w_hh.shape[0] // 4)[: len(CELLS[options.cell].state_names)]
        states = [p.x.new_zeros(len(p.weights), batch, width) for width in widths]
    y, *finals = aten.stack(
        options.cell, p.x, batch_sizes, states, p.weights, options.directions, options.dropout, options.training
    )
    return y, finals, {}


def run(
    options: Options, input: Any, hx: Any, weights: Sequence[Weights], lengths: Any, reset: Any, trace: bool
) -> tuple[Any, ...]:
    p, packed = prepare(options, input, hx, weights, lengths, reset, trace), isinstance(input, PackedSequence)
    with _without_autocast(p):
        if p.route.path == ATEN and not p.route.opaque:
            y, finals, traced = _run_stock(options, p, input.batch_sizes if packed else None)
        else:
            y, finals, traced = _run_layers(options, p, trace)
    output: Any = y
    if packed:
        output = PackedSequence(y, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
        if input.unsorted_indices is not None:
            finals = [each.index_select(1, input.unsorted_indices) for each in finals]
    elif input.dim() == 2:
        output = y.squeeze(1)
        finals = [each.squeeze(1).clone() for each in finals]  # a view cannot be detached in place
        traced = {name: each.squeeze(2) for name, each in traced.items()}
    elif options.batch_first:
        output, traced = y.transpose(0, 1), {name: each.transpose(1, 2) for name, each in traced.items()}
    final = tuple(finals) if len(finals) == 2 else finals[0]
    return (output, final, traced) if trace else (output, final)


def run_cell(cell: str, input: Tensor, hx: Any, weights: Weights) -> Any:
    p = prepare_cell(cell, input, hx, weights)
    h0, c0, *_ = *p.states, None, None
    call = make_call(cell, p.exact, False, p.x, h0, c0, p.sequences, p.weights)
    with _without_autocast(p):
        results = _run_layer(p.route, call)
    finals = [each.squeeze(0).clone() if input.dim() == 1 else each for each in results[1:3] if each is not None]
    return tuple(finals) if len(finals) == 2 else finals[0]
