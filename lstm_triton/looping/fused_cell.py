"""A traced cell, ready to run on tensors like those that it was traced with."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..call import FULL, KernelError, Sequences
from ..kernels import device as kernel_device
from ..kernels.plan import Plan, Resident
from ..kernels.traced.description import Description, Formulas, resident_plan_for, streamed_plan_for
from ..torch_internals import (
    any_autocast_enabled,
    bare_apply,
    current_gpu,
    dispatch_modes,
    is_legacy_batched,
    transforms_active,
)
from ..tracing.hoisting import Hoisted, draws, replay
from ..tracing.passes import write_formulas
from ..tracing.program import Program
from ..tracing.recording import Recording
from ..tracing.values import Obstacle, Varies, in_order
from .arguments import Arguments
from .python_loop import run_loop


def _plan(program: Program, description: Description) -> tuple[Plan, Formulas]:
    d, products = description, len(program.products)
    if d.heads > kernel_device.limits_of(d.device).sms:
        raise Obstacle(f"the cell has {d.heads} heads, more than the GPU has multiprocessors")
    if program.operand is not None:
        formulas = write_formulas(program, True, d.differentiable)
        plan = resident_plan_for(d, formulas, program.batch)
        if isinstance(plan.tiling, Resident):
            return plan, formulas
    elif products == 1:
        plan = streamed_plan_for(d, program.batch, "the matmul's operand is not a state, or one with a constant mask")
    else:
        plan = streamed_plan_for(d, program.batch, f"a step of this cell has {products or 'no'} matmuls on its states")
    return plan, write_formulas(program, False, d.differentiable)


class FusedCell:
    """Its `given` tensors are the inputs, the states, the constants and the cell's own."""

    def __init__(self, recording: Recording, arguments: Arguments, allows_tf32: bool) -> None:
        p, self.recording = Program(recording), recording
        inputs, weight = p.input_buffer(), p.weight()
        vectors, states = list(map(p.vector_buffer, p.vector_groups)), [p.initial[each] for each in p.states]
        tensors = [*filter(None, (inputs, weight)), *vectors, *states]
        self.results = [recording.output, *recording.new_states]
        used = set(in_order(self.results, attrgetter("operands")))
        for each in used:
            if each.device not in (p.device, torch.device("cpu")) or (each.device != p.device and each.varies):
                raise Obstacle(f"the step has tensors on {each.device} and on {p.device}")
        self.description = Description(
            device=p.device,
            dtype=p.dtype,
            exact=p.dtype == torch.float32 and not allows_tf32,
            heads=p.heads,
            hidden=p.width // p.heads,
            inputs=len(p.inputs),
            gates=tuple(map(len, p.products.values())),
            vector_counts=tuple(map(len, p.vector_groups)),
            input_dtype=inputs.dtype if inputs else p.dtype,
            weight_dtype=weight.dtype if weight else p.dtype,
            vector_dtypes=tuple(each.dtype for each in vectors),
            state_dtypes=tuple(each.dtype for each in states),
            output_dtype=recording.output.dtype,
            constants=p.constants,
            returned=tuple(p.own_states),
            reverse=arguments.reverse,
            ragged=arguments.sequences.lengths is not None,
            reset=arguments.sequences.reset is not None,
            differentiable=any(each.requires_grad for each in tensors),
        )
        self.batch, (self.plan, self.formulas) = p.batch, _plan(p, self.description)

        # What a second derivative starts from, as it runs the recorded step again in PyTorch.
        self.origins = [each for each in recording.given if each in used or each.varies] + draws(self.results)
        self.count, kept = len(tensors), self.origins if self.description.differentiable else []
        self.hoisted = Hoisted(recording.given, [*tensors, *kept], not allows_tf32)

    @cached_property
    def passes(self) -> Any:
        """Not imported with the package, which works without Triton."""
        try:
            from ..kernels.traced.passes import Passes
        except Exception as error:
            raise KernelError(f"the kernels do not load in this Triton ({type(error).__name__}: {error})") from error
        with kernel_device.on(self.description.device):
            return Passes(self.description, self.formulas, self.plan, self.batch)

    def narrowed(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The output and the final states in the shapes and types that the cell gives them."""
        found = []
        for tensor, like in zip(results, self.results, strict=False):
            tensor = tensor if tensor.shape[-1] == like.shape[-1] else tensor[..., : like.shape[-1]].contiguous()
            found.append(tensor if tensor.dtype == like.dtype or self.description.ragged else tensor.to(like.dtype))
        return found

    def run(self, given: Sequence[Tensor], sequences: Sequences) -> list[Tensor]:
        """The output and the final states."""
        passes, device, steps = self.passes, self.description.device, given[0].shape[0]
        if device.type == "cuda" and device.index != current_gpu():
            with kernel_device.on(device):
                return self.run(given, sequences)
        if any_autocast_enabled() and torch.is_autocast_enabled(device.type):  # the recording has its casts
            with torch.autocast(device.type, enabled=False):
                return self.run(given, sequences)
        tensors = self.hoisted(steps, given)
        if self.description.differentiable:
            return self.narrowed(_apply((self, steps, sequences), *tensors))
        return self.narrowed(passes.forward(steps, tensors, sequences))

    def differentiate_again(
        self, origins: Sequence[Tensor], sequences: Sequences, upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The origins' gradients, from the recorded step in a Python loop. In grad mode they are differentiable too."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Without a fresh node, a state carried from an earlier call would add that call's gradients to this one's.
            known = {value: each.view_as(each) for value, each in zip(self.origins, origins, strict=True)}
            inputs, states = (
                [each for each in known if each.varies == kind] for kind in (Varies.BY_STEP, Varies.WITH_STATE)
            )

            def step(of_inputs: Sequence[Tensor], of_states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
                pairs = zip((*inputs, *states), (*of_inputs, *of_states), strict=True)
                output, *new = replay(self.results, known | {value: each.to(value.dtype) for value, each in pairs})
                return output, new

            tensors = ([known[each] for each in group] for group in (inputs, states))
            output, final = run_loop(step, *tensors, sequences, self.description.reverse)  # type: ignore[call-arg, arg-type]
        pairs = [
            (result, gradient[..., : result.shape[-1]].to(result.dtype))
            for result, gradient in zip((output, *final), upstream, strict=True)
            if gradient is not None and result.requires_grad
        ]
        wanted = [each for each in known.values() if each.requires_grad]
        results, gradients = zip(*pairs, strict=True) if pairs else ((), ())
        found = iter(torch.autograd.grad(results, wanted, gradients, create_graph=create_graph, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in known.values()]


class TracedRecurrence(torch.autograd.Function):
    """Takes the kernels' tensors and then their origins. Backward gives the gradients of the ones or of the others."""

    @staticmethod
    def forward(ctx: Any, job: tuple[FusedCell, int, Sequences], *tensors: Tensor) -> tuple[Tensor, ...]:
        cell, steps, sequences = job
        passes, ctx.cell, ctx.steps = cell.passes, cell, steps
        *results, floats, operands = passes.forward(steps, tensors[: cell.count], sequences)
        parameters = tensors[passes.first_weight : passes.first_state]
        ctx.save_for_backward(floats, operands, sequences.lengths, sequences.reset, *parameters, *tensors[cell.count :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        cell, (floats, operands, lengths, reset, *rest) = ctx.cell, ctx.saved_tensors
        passes, first_origin = cell.passes, len(rest) - len(cell.origins)
        sequences = FULL if lengths is None and reset is None else Sequences(lengths=lengths, reset=reset)
        is_plain = all([each is None or (type(each) is Tensor and not is_legacy_batched(each)) for each in upstream])
        if torch.is_grad_enabled() or transforms_active() or dispatch_modes() or not is_plain:
            return None, *[None] * cell.count, *cell.differentiate_again(rest[first_origin:], sequences, upstream)
        needs_weight = ctx.needs_input_grad[1 + passes.first_weight]
        found = passes.backward(ctx.steps, rest[:first_origin], (floats, operands), sequences, upstream, needs_weight)
        return None, *found, *[None] * len(cell.origins)


_apply = bare_apply(TracedRecurrence)
