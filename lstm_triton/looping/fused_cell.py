"""A traced cell with its plan, for tensors like those that it was traced with."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..call import KernelError
from ..kernels import device as kernel_device
from ..kernels.plan import Plan, Resident
from ..kernels.traced.description import Description, Formulas, resident_plan_for, streamed_plan_for
from ..tracing.arranging import transposed
from ..tracing.hoisting import Hoisted, draws, is_projection
from ..tracing.passes import write_formulas
from ..tracing.program import Program
from ..tracing.recording import Recording
from ..tracing.values import Obstacle, Value, in_order
from .arguments import Arguments

BY_KEY: "WeakValueDictionary[str, FusedCell]" = WeakValueDictionary()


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
            outputs=len(p.outputs),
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
        if inputs and self._projects(inputs):
            x, weight = inputs.args[0], transposed(inputs.args[1])
            tensors[:1], self.description = (x, weight), self.description._replace(features=x.shape[1])

        # What a second derivative starts from, as it runs the recorded step again in PyTorch.
        self.origins = [each for each in recording.given if each in used or each.varies] + draws(self.results)
        self.key = uuid4().hex  # by which an operator finds it
        BY_KEY[self.key] = self
        self.count, kept = len(tensors), self.origins if self.description.differentiable else []
        self.hoisted = Hoisted(recording.given, [*tensors, *kept], not allows_tf32)

    def _projects(self, inputs: Value) -> bool:
        """Whether the passes can do the inputs' product themselves, which saves the host several autograd nodes."""
        d = self.description
        is_one_matrix = d.heads == 1 or d.inputs == self.formulas.gradient_columns  # as the inputs' gradient must be
        return is_projection(inputs) and inputs.dtype == d.dtype and is_one_matrix and inputs.args[0].size > 0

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
