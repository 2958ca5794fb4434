"""From the user's arguments to checked, cast and time-major tensors, and the route that they will take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import aten, checks
from .dispatch import ATEN, Route, is_exact, route
from .kernels.arguments import Sequences
from .kernels.call import Weights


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
    # A copy from pinned memory would read it later, when the caller may have changed it. Compiled code cannot tell.
    pageable = x.is_cuda and not (tensor.is_cuda or torch.compiler.is_compiling() or tensor.is_pinned())
    return tensor.to(x.device, non_blocking=pageable)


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
            checks.packing(input)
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
    way = route(x.device, x.dtype, aten.expresses(options.cell, lengths, reset, trace), False)
    if packed and (way.path != ATEN or way.opaque):
        sequences = _packed_sequences(input.batch_sizes, x.device)
    else:
        lengths = None if lengths is None else _to_device(lengths.reshape(-1).long(), x)
        reset = None if reset is None else _to_device(_time_major(reset, batched, options).contiguous(), x)
        sequences = Sequences(lengths, None, reset)
    return Prepared(way, is_exact(x.dtype, False), x, states, weights, sequences)


def prepare_cell(cell: str, input: Tensor, hx: Any, weights: Weights) -> Prepared:
    x, states, cast = _autocast(input, checks.as_states(cell, hx), [weights])
    for name, tensor in zip(("input", "hx", "hx"), (x, *states), strict=False):
        if tensor.dim() not in (1, 2):
            raise ValueError(f"Expected {name} to be 1D or 2D, got {tensor.dim()}D instead")
    if not torch.jit.is_tracing():
        checks.weights_and_states(cell, x, cast, 1, states, x.shape[:-1])
    if x.dim() == 1:
        x, states = x.unsqueeze(0), [each.unsqueeze(0) for each in states]
    way = route(x.device, x.dtype, aten.expresses(cell), True)
    return Prepared(way, is_exact(x.dtype, True), x, states, cast, Sequences(None, None, None))
