"""Where every module and function comes in, and where results get the shapes of `torch.nn`'s."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..backend import fused
from ..call import Call, KernelError, Result, Signature, Trace
from . import checks, masks, preparation
from .routing import available_route
from .signatures import Options


def _fall_back(call: Call, error: KernelError) -> Result:
    fused.give_up(call.signature, error)
    return available_route(call.signature).backend.run(call)


def _collect_trace(signature: Signature, traces: Sequence[Trace]) -> dict[str, Tensor]:
    """Each is [layers * directions, ..., width], with the input's shape in between."""
    s, cell = signature, signature.cell

    def by_layer(buffers: list[Any], count: int) -> tuple[Tensor, ...]:
        stacked = torch.stack([part for buffer in buffers for part in buffer.chunk(s.directions, -1)])
        return (stacked.transpose(1, 2) if s.batch_first else stacked).chunk(count, -1)

    found = by_layer([each.gates.detach() for each in traces], cell.gates) + by_layer([each.y for each in traces], 1)
    if cell.states > 1:
        found += by_layer([each.other_states for each in traces], cell.states - 1)
    return {name: each for name, each in zip(cell.gate_names + cell.state_names, found, strict=True) if name}


def with_batch(options: Options, input: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, ...]:
    """The options, x, its packing, the states, `lengths` and `reset`, with a batch of one if the input has none."""
    states = () if hx is None else checks.as_states(options.cell, hx)
    if isinstance(input, PackedSequence) and not options.is_cell:
        return options, input.data, input, states, lengths, reset
    rank, batched_rank = input.dim(), 2 if options.is_cell else 3
    if rank == batched_rank:
        return options, input, None, states, lengths, reset
    if rank != batched_rank - 1:
        raise ValueError(f"Expected input to be {batched_rank - 1}D or {batched_rank}D, got {rank}D instead")
    checks.unbatched_states(states, rank)
    if reset is not None:
        checks.reset(reset, input.shape[:-1], options.directions)
        reset = reset.unsqueeze(1)
    if isinstance(lengths, Tensor) and lengths.dim() == 0:
        lengths = lengths.unsqueeze(0)
    states = [each.unsqueeze(-2) for each in states]
    return options._replace(batch_first=False), input.unsqueeze(-2), None, states, lengths, reset


def run(
    options: Options,
    input: Any,
    hx: Any,
    weights: Sequence[Tensor],
    training: bool = False,
    dropout: float = 0.0,
    lengths: Any = None,
    reset: Any = None,
    trace: bool = False,
    recurrent_dropout: float = 0.0,
) -> Any:
    """A cell returns its state; a layer its output and state, and the trace if asked."""
    options, x, packing, states, lengths, reset = with_batch(options, input, hx, lengths, reset)
    if packing is not None and torch.compiler.is_dynamo_compiling():  # its sizes are data, so no graph can hold it
        eager: Callable[..., Any] = torch.compiler.disable(run)
        return eager(options, input, hx, weights, training, dropout, lengths, reset, trace, recurrent_dropout)
    if recurrent_dropout:
        options, states = masks.add_to(options, x, packing, states, weights, recurrent_dropout)
    prepared, call = preparation.prepare(options, x, packing, states, weights, training, dropout, lengths, reset, trace)
    try:
        y, final, traces = prepared.run(call)
    except KernelError as error:
        y, final, traces = _fall_back(call, error)
    output: Any = y
    if recurrent_dropout:
        final = masks.remove_from(call.signature, final)
    traced = _collect_trace(call.signature, traces) if trace else {}
    if packing is not None:
        output = PackedSequence._make((y, packing.batch_sizes, packing.sorted_indices, packing.unsorted_indices))
    elif x is not input:
        output = None if y is None else y.squeeze(1)
        final = [each.squeeze(-2).clone() for each in final]  # a view cannot be detached in place
        traced = {name: each.squeeze(2) for name, each in traced.items()}
    state = tuple(final) if len(final) > 1 else final[0]
    return state if options.is_cell else (output, state, traced) if trace else (output, state)
