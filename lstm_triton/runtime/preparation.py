"""From the user's arguments to a checked call and the function that runs it.

All that does not depend on the length and the exact batch size is worked out once. To find it again, the settings and
the tensors themselves are read anew on every call, so nothing that changes them can leave it stale.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..backend import aten, folding, fused
from ..call import FULL, Call, Result, Signature
from ..kernels.device import DTYPES
from ..torch_internals import (
    any_autocast_enabled,
    cudnn_enabled,
    dispatch_modes,
    is_certain,
    is_dynamic,
    is_intercepted,
    is_lazy,
    is_profiling,
    is_recording_a_cell,
    make_matcher,
)
from . import checks, profiling, sequences, settings
from .execution import make_runner
from .routing import PLAIN_TYPES, Route, batch_class, choose_route, current_tracer
from .signatures import Options, describe

MOST_KEYS, MOST_FOR_A_KEY = 256, 16


class Facts(NamedTuple):
    """What decides how a call runs, beside its options and its tensors."""

    backend: str
    autocast: torch.dtype | None
    allows_tf32: bool
    grad_enabled: bool
    packed: bool
    lengths: bool
    reset: bool
    trace: bool
    folds: bool


class Prepared(NamedTuple):
    signature: Signature
    route: Route
    run: Callable[[Call], Result]
    widens_weights: bool  # under autocast, weights of mixed types are all read as float32


# For each key, the calls prepared under it, each with a test of whether tensors are like those it was prepared for.
_prepared: dict[tuple[Any, ...], tuple[tuple[Callable[..., bool], Prepared], ...]] = {}
rerouted: dict[tuple[Signature, int], Prepared] = {}  # the routes that `tune` has chosen, by signature and batch size


def forget() -> None:
    _prepared.clear()


def _remember(
    key: tuple[Any, ...], prepared: Prepared, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> None:
    free_axes = [range(x.dim() - 1), *[(each.dim() - 2,) for each in states], *[()] * len(weights)]
    if len(_prepared) >= MOST_KEYS:
        forget()
    _prepared[key] = (
        (make_matcher((x, *states, *weights), free_axes), prepared),
        *_prepared.get(key, ())[: MOST_FOR_A_KEY - 1],
    )


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    if x.is_meta or x.dtype not in DTYPES or not torch.is_autocast_enabled(device_type := x.device.type):
        return None
    dtype = torch.get_autocast_dtype(device_type)
    return dtype if dtype.itemsize == 2 else None


def _folds(options: Options, weights: Sequence[Tensor], steps: int, shape: Sequence[int], tracer: str) -> bool:
    """A compiler makes a graph for each answer. An exported program must serve every size, so it folds only if sure."""
    hidden, width = weights[1].shape[0] // options.cell.gates, weights[1].shape[-1]
    if is_certain(steps == 1) or options.cell.output or not folding.suits(hidden, width):
        return False
    pays = folding.pays(hidden, shape[0] * (shape[1] if len(shape) == 3 else 1))
    return is_certain(pays) if tracer == "export" else bool(pays)


def _work_out(
    options: Options,
    facts: Facts,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    steps: int,
    batch: int,
    tracer: str,
) -> Prepared:
    tensors, is_recorded = (x, *states, *weights), tracer == "jit"  # a trace records every look at a size
    checks.tensors(weights)
    if facts.packed and (facts.lengths or facts.reset):
        raise ValueError("lengths and reset go with padded input, not with a PackedSequence")
    exact = x.dtype == torch.float32 and facts.autocast is None and not facts.allows_tf32
    signature = describe(
        *(options, x, states, weights),
        backend=facts.backend,
        autocast=facts.autocast,
        exact=exact,
        packed=facts.packed,
        ragged=facts.packed or facts.lengths,
        reset=facts.reset,
        trace=facts.trace,
        differentiable=facts.grad_enabled and not is_recorded and any([each.requires_grad for each in tensors]),
        steps=None if is_recorded else steps,
    )
    if not is_recorded:
        checks.placement_and_widths(signature, x, states, weights)
        checks.state_shapes(signature, states, batch)
    mixed = any([each.dtype != signature.weight_dtype for each in weights])
    observed = not tracer and bool(dispatch_modes() or not PLAIN_TYPES.issuperset(map(type, tensors)))
    signature = signature._replace(
        weight_dtype=torch.float32 if mixed else signature.weight_dtype,
        folded=facts.folds and not exact,
        vetted=not (tracer or observed) and not any(map(is_lazy, tensors)),
    )
    # Like an exported program, the recording of a cell wants PyTorch's own operators.
    if not torch.compiler.is_dynamo_compiling() and is_recording_a_cell():
        tracer = "export"
    route = choose_route(signature, batch, tracer, observed, tracer == "export" and is_dynamic(steps))
    run = make_runner(route, signature, is_eager=not (tracer or observed))
    if not (tracer or observed) and is_profiling():
        run = profiling.named(run, signature)
    return Prepared(signature, route, run, mixed)


def prepare(
    options: Options,
    x: Tensor,
    packing: PackedSequence | None,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    training: bool,
    dropout: float,
    lengths: Any,
    reset: Any,
    trace: bool,
) -> tuple[Prepared, Call]:
    """x is batched: the input itself, or the data of `packing`."""
    compiling = torch.compiler.is_compiling()
    intercepted = compiling or is_intercepted()
    tracer, shape, packed = current_tracer(compiling) if intercepted else "", x.shape, packing is not None
    if packing is None:
        steps, batch = options.sizes(shape)
    else:
        sizes = sequences.batch_sizes(packing, tracer)
        steps, batch = packing.batch_sizes.shape[0], sizes[0]
    autocast = _autocast_dtype(x) if any_autocast_enabled() else None
    if compiling:
        allows_tf32 = settings.allows_tf32_when_compiled(options.is_cell, tracer != "compile")
    else:
        allows_tf32 = settings.allows_tf32(options.is_cell)
    folds = options.projected and tracer != "jit" and _folds(options, weights, steps, shape, tracer)
    extras = (packed, lengths is not None, reset is not None, bool(trace), folds)
    facts = (settings.backend, autocast, allows_tf32, torch.is_grad_enabled(), *extras)  # a plain tuple is quicker

    if intercepted:
        prepared = _work_out(options, Facts(*facts), x, states, weights, steps, batch, tracer)
    else:
        key: tuple[Any, ...] = (
            options,
            facts,
            steps == 1,
            steps > aten.MOST_CUDNN_STEPS,
            batch_class(batch),
            len(states),
            len(weights),
            shape[-1],
        )
        key += (weights[0].numel(), x.get_device(), cudnn_enabled(), fused.failure_count, is_profiling())
        for matches, prepared in _prepared.get(key, ()):  # noqa: B007
            if matches(x, *states, *weights):
                break
        else:
            prepared = _work_out(options, Facts(*facts), x, states, weights, steps, batch, tracer)
            _remember(key, prepared, x, states, weights)
        if rerouted:
            prepared = rerouted.get((prepared.signature, batch), prepared)

    signature, found = prepared.signature, FULL
    if tracer != "jit":
        if steps == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        for state in states:  # all else about them has been checked
            if state.shape[-2] != batch:
                checks.state_shapes(signature, states, batch)
    if autocast:  # the states stay as exact as they came
        states = [each.float() for each in states]
        weights = [each.float() for each in weights] if prepared.widens_weights else weights
    if packing is not None:
        found = (
            FULL
            if prepared.route.backend is aten and not prepared.route.opaque
            else sequences.of_packed(packing, sizes)
        )
    elif lengths is not None or reset is not None:
        found = sequences.of_padded(signature, x, steps, batch, lengths, reset, tracer)
    dropout = dropout if training and signature.layers > 1 else 0.0
    return prepared, Call(signature, x, states, weights, found, steps, batch, training, dropout, packing)
