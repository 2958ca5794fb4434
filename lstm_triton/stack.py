"""A whole call, from the user's tensors to each layer's `Call` and back: layout, packing, layers and dropout."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import aten, autograd, checks, onnx, projection, reference
from .dispatch import ATEN, ONNX, Route, is_exact, route
from .kernels.arguments import Sequences
from .kernels.call import Call, Results, Weights, make_call
from .kernels.spec import CELLS


class Options(NamedTuple):
    cell: str
    directions: int = 1
    batch_first: bool = False
    dropout: float = 0.0
    training: bool = False


class Prepared(NamedTuple):
    """A checked call: time-major, batched, and sorted if packed."""

    route: Route
    exact: bool
    x: Tensor
    states: Sequence[Tensor]
    weights: Sequence[Weights]
    sequences: Sequences


def _autocast(x: Tensor, states: Sequence[Tensor], weights: Sequence[Weights]) -> tuple[Any, ...]:
    if not torch._C._is_any_autocast_enabled() or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x, states, weights
    dtype = torch.get_autocast_dtype(x.device.type)

    def cast(tensor: Any) -> Any:
        eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return cast(x), [cast(each) for each in states], [Weights(*[cast(tensor) for tensor in each]) for each in weights]


def _packed_sequences(batch_sizes: Tensor, device: torch.device) -> Sequences:
    batch = int(batch_sizes[0])
    lengths = torch.searchsorted(-batch_sizes, -torch.arange(batch, device="cpu"))
    padding = lengths[: batch % 2]  # keeps the offsets aligned, whatever the batch
    both = torch.cat([lengths, padding, batch_sizes.cumsum(0) - batch_sizes]).to(device, non_blocking=True)
    return Sequences(both[:batch], both[batch + batch % 2 :], None)


def _time_major(tensor: Tensor, batched: bool, options: Options) -> Tensor:
    return tensor.unsqueeze(1) if not batched else tensor.transpose(0, 1) if options.batch_first else tensor


def _to_device(tensor: Tensor, x: Tensor) -> Tensor:
    return tensor.to(x.device, non_blocking=x.is_cuda and not tensor.is_cuda and not _pinned(tensor))


def _pinned(tensor: Tensor) -> bool:
    """A copy from pinned memory would read it later, when the caller may have changed it."""
    return not torch.compiler.is_compiling() and tensor.is_pinned()


def prepare(
    options: Options, input: Any, hx: Any, weights: Sequence[Weights], lengths: Any, reset: Any, trace: bool
) -> Prepared:
    packed, checking = isinstance(input, PackedSequence), not torch.jit.is_tracing()  # a trace records every check
    x, states, weights = _autocast(input.data if packed else input, checks.as_states(options.cell, hx), weights)
    if packed and (lengths is not None or reset is not None):
        raise ValueError("lengths and reset go with padded input, not with a PackedSequence")
    if not packed and x.dim() not in (2, 3):
        raise ValueError(f"Expected input to be 2D or 3D, got {x.dim()}D instead")
    batched, given_shape = packed or x.dim() == 3, x.shape[:-1]
    x = x if packed else _time_major(x, batched, options)
    if checking:
        if packed:
            checks.batch_sizes(input.batch_sizes, x)
        batch = int(input.batch_sizes[0]) if packed else x.shape[1]
        checks.input_dtype(x, weights[0].w_ih)
        lead = (len(weights), batch) if batched else (len(weights),)
        checks.weights_and_states(options.cell, x, weights, options.directions, states, lead)
        if x.shape[0] == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        if lengths is not None:
            checks.lengths(lengths, batch, batched)
        if reset is not None:
            checks.reset(reset, given_shape, options.directions)

    if not batched:
        states = [each.unsqueeze(1) for each in states]
    elif packed and input.sorted_indices is not None:
        states = [each.index_select(1, input.sorted_indices) for each in states]
    stock = options.cell in aten.STOCK_CELLS and lengths is None and reset is None and not trace
    way = route(x.device, x.dtype, stock, False)
    if packed and (way.path != ATEN or way.opaque):
        sequences = _packed_sequences(input.batch_sizes, x.device)
    else:
        lengths = None if lengths is None else _to_device(lengths.reshape(-1).long(), x)
        reset = None if reset is None else _to_device(_time_major(reset, batched, options).contiguous(), x)
        sequences = Sequences(lengths, None, reset)
    return Prepared(way, is_exact(x.dtype, False), x, states, weights, sequences)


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
        results.append(
            _run_layer(p.route, make_call(options.cell, p.exact, trace, x.contiguous(), h0, c0, p.sequences, weights))
        )
        x = results[-1].y
    finals = [[each.h_n for each in results], [each.c_n for each in results]][: len(cell.state_names)]
    return (
        x,
        [each[0] if layers == 1 else torch.cat(each) for each in finals],
        _collect_trace(options, results) if trace else {},
    )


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
        batch = p.x.shape[1] if batch_sizes is None else int(batch_sizes[0])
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
        output, finals = (
            y.squeeze(1),
            [each.squeeze(1).clone() for each in finals],
        )  # a view cannot be detached in place
        traced = {name: each.squeeze(2) for name, each in traced.items()}
    elif options.batch_first:
        output, traced = y.transpose(0, 1), {name: each.transpose(1, 2) for name, each in traced.items()}
    final = tuple(finals) if len(finals) == 2 else finals[0]
    return (output, final, traced) if trace else (output, final)


def prepare_cell(cell: str, input: Tensor, hx: Any, weights: Weights) -> Prepared:
    x, states, cast = _autocast(input, checks.as_states(cell, hx), [weights])
    for name, tensor in zip(("input", "hx", "hx"), (x, *states), strict=False):
        if tensor.dim() not in (1, 2):
            raise ValueError(f"Expected {name} to be 1D or 2D, got {tensor.dim()}D instead")
    if not torch.jit.is_tracing():
        checks.weights_and_states(cell, x, cast, 1, states, x.shape[:-1])
    if x.dim() == 1:
        x, states = x.unsqueeze(0), [each.unsqueeze(0) for each in states]
    return Prepared(
        route(x.device, x.dtype, cell in aten.STOCK_CELLS, True),
        is_exact(x.dtype, True),
        x,
        states,
        cast,
        Sequences(None, None, None),
    )


def run_cell(cell: str, input: Tensor, hx: Any, weights: Weights) -> Any:
    p = prepare_cell(cell, input, hx, weights)
    h0, c0, *_ = *p.states, None, None
    call = make_call(cell, p.exact, False, p.x, h0, c0, p.sequences, p.weights)
    with _without_autocast(p):
        results = _run_layer(p.route, call)
    finals = [each.squeeze(0).clone() if input.dim() == 1 else each for each in results[1:3] if each is not None]
    return tuple(finals) if len(finals) == 2 else finals[0]
