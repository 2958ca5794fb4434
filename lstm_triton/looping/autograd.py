"""Running a fused cell: the work outside the loop, and then one autograd node around the kernels."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call import FULL, KernelError, Sequences
from ..kernels import device as kernel_device
from ..runtime import settings
from ..runtime.routing import PLAIN_TYPES
from ..torch_internals import (
    any_autocast_enabled,
    bare_apply,
    current_gpu,
    dispatch_modes,
    is_legacy_batched,
    transforms_active,
)
from ..tracing.hoisting import replay
from ..tracing.values import Varies
from . import operators
from .fused_cell import FusedCell
from .python_loop import run_loop


def _differentiate_again(
    cell: FusedCell, origins: Sequence[Tensor], sequences: Sequences, upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The origins' gradients, from the recorded step in a Python loop. In grad mode they are differentiable too."""
    create_graph = torch.is_grad_enabled()
    inputs = [each for each in cell.origins if each.varies == Varies.BY_STEP]
    states = [each for each in cell.origins if each.varies == Varies.WITH_STATE]

    def step(of_inputs: Sequence[Tensor], of_states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        pairs = zip((*inputs, *states), (*of_inputs, *of_states), strict=True)
        output, *new = replay(cell.results, known | {value: each.to(value.dtype) for value, each in pairs})
        return output, new

    with torch.enable_grad():
        # Without a fresh node, a state carried from an earlier call would add that call's gradients to this one's.
        known = {value: each.view_as(each) for value, each in zip(cell.origins, origins, strict=True)}
        first = [known[each] for each in states]
        output, final = run_loop(step, [known[each] for each in inputs], first, sequences, cell.description.reverse)
    pairs = [
        (result, gradient.narrow(-1, 0, result.shape[-1]).to(result.dtype))
        for result, gradient in zip((output, *final), upstream, strict=True)
        if gradient is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(origins)
    (results, gradients), wanted = zip(*pairs, strict=True), [each for each in known.values() if each.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, gradients, create_graph=create_graph, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in known.values()]


class TracedRecurrence(torch.autograd.Function):
    """Takes the kernels' tensors and then their origins. Backward gives the gradients of the ones or of the others."""

    @staticmethod
    def forward(ctx: Any, job: tuple[FusedCell, Any, int, Sequences], *tensors: Tensor) -> tuple[Tensor, ...]:
        cell, passes, steps, sequences = job
        ctx.cell, ctx.steps = cell, steps
        *results, floats, operands = passes.forward(steps, tensors[: cell.count], sequences)
        reread = tensors[cell.passes.reread]
        ctx.save_for_backward(floats, operands, sequences.lengths, sequences.reset, *reread, *tensors[cell.count :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        cell, (floats, operands, lengths, reset, *rest) = ctx.cell, ctx.saved_tensors
        first_origin, present = len(rest) - len(cell.origins), [each for each in upstream if each is not None]
        sequences = FULL if lengths is None and reset is None else Sequences(lengths=lengths, reset=reset)
        if not (torch.is_grad_enabled() or transforms_active() or any(map(is_legacy_batched, present))):
            is_seen = torch.compiler.is_compiling() or dispatch_modes() or set(map(type, present)) - PLAIN_TYPES
            passes = operators.AsOperators(cell.key) if is_seen else cell.passes
            needs = ctx.needs_input_grad[1 : 1 + cell.count]
            try:
                found = passes.backward(ctx.steps, rest[:first_origin], (floats, operands), sequences, upstream, needs)
                return None, *found, *[None] * len(cell.origins)
            except KernelError as error:
                if settings.backend == "triton":
                    raise
                warnings.warn(f"lstm_triton runs a backward pass in a Python loop: {error}", RuntimeWarning, 1)
        return None, *[None] * cell.count, *_differentiate_again(cell, rest[first_origin:], sequences, upstream)


_apply = bare_apply(TracedRecurrence)


def run(cell: FusedCell, passes: Any, given: Sequence[Any], sequences: Sequences) -> list[Tensor]:
    """The output and the final states. `passes` are the cell's own, or those as operators."""
    device, steps = cell.description.device, given[0].shape[0]
    if device.type == "cuda" and device.index != current_gpu():
        with kernel_device.on(device):
            return run(cell, passes, given, sequences)
    if any_autocast_enabled() and torch.is_autocast_enabled(device.type):  # the recording has its casts
        with torch.autocast(device.type, enabled=False):
            return run(cell, passes, given, sequences)
    tensors = cell.hoisted(steps, given)
    if cell.description.differentiable:
        return cell.narrowed(_apply((cell, passes, steps, sequences), *tensors))
    return cell.narrowed(passes.forward(steps, tensors, sequences))
