"""The Function that joins a stack's forward pass to its backward pass, as a single node of the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import reference
from ..call import FULL, Call, Downstream, Needs, Result, Sequences, Trace, Upstream
from ..kernels.buffers import reads_output
from ..torch_internals import bare_apply, is_legacy_batched, is_profiling, transforms_active
from . import passes, profiling

Kept = Sequence[Tensor | None]
Forward = Callable[[Call], tuple[Result, Kept]]
Backward = Callable[[Call, Tensor | None, Kept, Upstream, Needs], Downstream]


class Recurrence(torch.autograd.Function):
    """Returns y, the trace's gates and other states, and the final states.

    The style with `ctx` in `forward` is on purpose: `setup_context` costs five times as much for each call.
    """

    @staticmethod
    def forward(ctx: Any, job: tuple[Call, Forward, Backward], *differentiable: Tensor) -> tuple[Tensor | None, ...]:
        call, forward, ctx.run_backward = job
        result, kept = forward(call)
        s = call.signature
        ctx.facts = (s, len(call.states), call.steps, call.batch, call.training, call.dropout)
        sequences = () if call.sequences is FULL else call.sequences
        ctx.save_for_backward(*differentiable, result.y if kept and reads_output(s) else None, *sequences, *kept)
        ctx.set_materialize_grads(False)
        if not result.traces:
            return result.y, None, None, *result.states
        (trace,) = result.traces
        ctx.mark_non_differentiable(trace.gates)
        return result.y, trace.gates, trace.other_states, *result.states

    @staticmethod
    def backward(ctx: Any, dy: Any, _: Any, d_other_states: Any, *d_states: Any) -> tuple[Tensor | None, ...]:
        (s, state_count, *sizes), wanted, saved = ctx.facts, ctx.needs_input_grad[1:], ctx.saved_tensors
        upstream, first_weight, count = Upstream(dy, d_states, d_other_states), 1 + state_count, len(wanted)
        present = [each for each in (dy, d_other_states, *d_states) if each is not None]
        if not present:
            return (None,) * (1 + count)
        y, kept, sequences = saved[count], saved[count + 1 :], FULL
        if s.ragged or s.reset:
            sequences, kept = Sequences._make(kept[: len(FULL)]), kept[len(FULL) :]
        call = Call(s, saved[0], saved[1:first_weight], saved[first_weight:count], sequences, *sizes)
        needs = Needs(wanted[0], True in wanted[1:first_weight], True in wanted[first_weight:])
        if torch.is_grad_enabled() or transforms_active() or any(map(is_legacy_batched, present)):
            found = passes.recompute(reference, call, kept, upstream, needs)
        elif is_profiling():
            with torch.profiler.record_function(f"{profiling.label(s)}_backward"):
                found = ctx.run_backward(call, y, kept, upstream, needs)
        else:
            found = ctx.run_backward(call, y, kept, upstream, needs)
        return None, found.x, *found.states, *(found.weights or (None,) * len(call.weights))


_apply = bare_apply(Recurrence)


def apply(call: Call, forward: Forward, backward: Backward) -> Result:
    y, gates, other_states, *states = _apply((call, forward, backward), call.x, *call.states, *call.weights)
    return Result(y, states, () if gates is None else [Trace(gates, y, other_states)])
