"""A traced cell's two passes: a launch each, and then the sums that give the weight's and the vectors' gradients."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...backend.matmul import matmul, suits_pytorch
from ...call import Sequences
from ...torch_internals import is_lazy
from ..addresses import addresses, all_dense, dense, strided_gradient
from ..plan import Plan, Resident
from ..triton_internals import active_driver
from .description import Description, Formulas
from .launcher import NO_GRADIENTS, ResidentTraced, StreamedTraced

_NULL_GRADIENTS = (0,) * len(NO_GRADIENTS)


@lru_cache(256)
def _loops(description: Description, formulas: Formulas, tiling: Any, driver: Any) -> ResidentTraced | StreamedTraced:
    return (ResidentTraced if isinstance(tiling, Resident) else StreamedTraced)(description, formulas, tiling)


class Passes:
    """For one batch size. Make it with the device current. Both kernels compile now, to fail before either runs."""

    def __init__(self, description: Description, formulas: Formulas, plan: Plan, batch: int) -> None:
        d, driver = description, active_driver()
        self.description, self.formulas, self.grid, self.batch = d, formulas, plan.grid, batch
        loops, self.is_resident = _loops(d, formulas, plan.tiling, driver), isinstance(plan.tiling, Resident)
        self.kernels = [loops.kernel(backward) for backward in (False, True)[: 1 + d.differentiable]]
        self.scratch_words = [loops.scratch_words(plan, batch, backward) for backward in (False, True)]
        self.sum_words, self.vector_rows = loops.sum_words, loops.vector_rows(plan, batch)
        self.current_stream, self.device_index = driver.get_current_stream, driver.get_current_device()
        self.width, self.first_weight = d.heads * d.hidden, int(d.inputs > 0)
        self.first_state = self.first_weight + bool(d.gates) + len(d.vector_counts)

        # Each address among the kernels' `Weights`, as the index of its tensor and the bytes from that one's start.
        head_bytes = sum(d.gates) * d.hidden**2 * d.weight_dtype.itemsize
        self.head_offsets = [head * head_bytes for head in range(d.heads * bool(d.gates))]
        self.vector_offsets = [
            (bool(d.gates) + index, k * d.hidden * dtype.itemsize)
            for index, (count, dtype) in enumerate(zip(d.vector_counts, d.vector_dtypes, strict=True))
            for k in range(count)
        ]
        vector_bytes = [
            count * self.width * dtype.itemsize for count, dtype in zip(d.vector_counts, d.vector_dtypes, strict=True)
        ]
        self.parameter_sizes = [(size, d.device) for size in [d.heads * head_bytes] * bool(d.gates) + vector_bytes]

    def _weights_at(self, at: Sequence[int]) -> tuple[Any, ...]:
        heads = tuple([at[0] + offset for offset in self.head_offsets])
        return 0, heads, 0, 0, 0, tuple([at[index] + offset for index, offset in self.vector_offsets])

    def _launch(self, backward: bool, like: Tensor, steps: int, sequences: Sequences, *addresses_of: Any) -> None:
        inputs, weights, first, last, outputs, saved, gradients = addresses_of
        (words, cleared), scratch, sums = self.scratch_words[backward], None, None
        if words:
            scratch = (like.new_zeros if cleared == words else like.new_empty)(words, dtype=torch.float32)
            if 0 < cleared < words:
                scratch[:cleared].zero_()
        if self.sum_words:
            sums = like.new_full((steps * self.batch * self.sum_words,), -1, dtype=torch.int32)
        *sequences_at, scratch_at = addresses((*sequences, sums, scratch))
        shared = (weights, tuple(sequences_at), first, last)
        if not self.is_resident:
            arguments: tuple[Any, ...] = (inputs, *shared, outputs, saved, gradients)
        else:
            arguments = (*shared, saved, gradients) if backward else (inputs, *shared, outputs, saved)
        stream = self.current_stream(self.device_index)
        self.kernels[backward].launch(self.grid, stream, (steps, self.batch, *arguments, scratch_at))

    def empty_results(self, like: Tensor, steps: int) -> list[Tensor]:
        """The output, the final states, and what backward needs: the saved columns and the products' operands."""
        d, rows = self.description, steps * self.batch
        results = [like.new_empty(steps, self.batch, d.outputs * self.width, dtype=d.output_dtype)]
        results += [like.new_empty(self.batch, self.width, dtype=d.state_dtypes[index]) for index in d.returned]
        if d.differentiable:
            results.append(like.new_empty(rows, self.formulas.saved_columns * self.width, dtype=torch.float32))
            results.append(like.new_empty(rows, len(d.gates) * self.width, dtype=d.dtype))
        return results

    def empty_gradients(self, like: Tensor, steps: int, parameters: Sequence[Tensor]) -> list[Tensor]:
        """In the shapes and types of `backward`'s, with an empty vector for None."""
        d, found = self.description, []
        if d.inputs:
            found.append(like.new_empty(steps, self.batch, d.inputs * self.width, dtype=d.dtype))
        if d.gates:
            found.append(like.new_empty(parameters[0].shape, dtype=d.dtype))
        for vector, first in zip(parameters[bool(d.gates) :], self.formulas.first_of_vectors, strict=True):
            found.append(like.new_empty(0 if first < 0 else vector.shape, dtype=torch.float32))
        return found + [like.new_empty(self.batch, self.width, dtype=dtype) for dtype in d.state_dtypes]

    def _of_states(self, returned: Sequence[Tensor | None]) -> tuple[int, ...]:
        at = [0] * len(self.description.state_dtypes)
        for index, address in zip(self.description.returned, addresses(returned), strict=False):
            at[index] = address
        return tuple(at)

    def forward(self, steps: int, tensors: Sequence[Tensor], sequences: Sequences) -> list[Tensor]:
        """`tensors` are as `Description` lists them."""
        tensors, at = all_dense(tensors, aligned=True, vetted=not any(map(is_lazy, tensors)))
        results = self.empty_results(tensors[-1], steps)
        saved_at = (0, *addresses(results[-2:]), 0) if self.description.differentiable else (0, 0, 0, 0)
        self._launch(
            *(False, tensors[-1], steps, sequences),
            at[0],
            self._weights_at(at[self.first_weight : self.first_state]),
            at[self.first_state :],
            self._of_states(results[1:]),
            (results[0].data_ptr(), 0, 0),
            saved_at,
            _NULL_GRADIENTS,
        )
        return results

    def _weight_gradient(self, d_columns: Tensor, operands: Tensor) -> Tensor:
        """Both are [rows, heads * their columns * hidden]."""
        d, parts = self.description, []
        if d.heads > 1:
            d_columns, operands = (each.unflatten(1, (d.heads, -1)).transpose(0, 1) for each in (d_columns, operands))
        for index, (first, gates) in enumerate(zip(self.formulas.first_of_gates, d.gates, strict=True)):
            is_whole = gates == self.formulas.gradient_columns
            left = (d_columns if is_whole else d_columns.narrow(-1, first * d.hidden, gates * d.hidden)).mT
            right = operands.narrow(-1, index * d.hidden, d.hidden) if len(d.gates) > 1 else operands
            if suits_pytorch(d.dtype, left.numel() * d.hidden, d.exact):
                parts.append(left @ right)
            elif d.heads == 1:
                parts.append(matmul(left, right, d.exact))
            else:
                parts.append(torch.stack([matmul(*pair, d.exact) for pair in zip(left, right, strict=True)]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -2)

    def backward(
        self,
        steps: int,
        parameters: Sequence[Tensor],
        kept: Sequence[Tensor],
        sequences: Sequences,
        upstream: Sequence[Tensor | None],
        needs_weight: bool,
    ) -> list[Tensor | None]:
        """The gradients of forward's tensors, from those of the output and the final states.

        `parameters` are the weight and the vectors. A gradient may have another floating type than its tensor.
        """
        d, f, batch = self.description, self.formulas, self.batch
        if [(each.nbytes, each.device) for each in parameters] != self.parameter_sizes:
            raise RuntimeError("the weights' type, size or device changed between the forward and the backward pass")
        parameters, at = all_dense(parameters, aligned=True, vetted=not any(map(is_lazy, parameters)))
        (floats, operands), dy = map(dense, kept), upstream[0]
        dy, dy_at = (None, (0, 0, 0)) if dy is None else strided_gradient(dy, steps, batch, False)
        d_final = [each if each is None else dense(each) for each in upstream[1:]]
        d_initial = [floats.new_empty(batch, self.width, dtype=dtype) for dtype in d.state_dtypes]
        d_columns = operands.new_empty(steps * batch, f.gradient_columns * self.width)
        shape = self.vector_rows, d.heads, f.vector_columns * d.hidden
        totals = floats.new_empty(shape) if self.is_resident else floats.new_zeros(shape)
        self._launch(
            *(True, floats, steps, sequences, 0, self._weights_at(at)),
            self._of_states(d_final),
            addresses(d_initial),
            (0, 0, 0),
            (0, floats.data_ptr(), operands.data_ptr(), 0),
            (*dy_at, 0, d_columns.data_ptr(), 0, totals.data_ptr()),
        )
        found: list[Tensor | None] = []
        if d.inputs == f.gradient_columns > 0:
            found.append(d_columns.view(steps, batch, -1))
        elif d.inputs:
            found.append(d_columns.view(steps, batch, d.heads, -1)[..., : d.inputs * d.hidden].flatten(2))
        if d.gates:
            found.append(self._weight_gradient(d_columns, operands).view(-1, d.hidden) if needs_weight else None)
        for vector, first, count in zip(parameters[bool(d.gates) :], f.first_of_vectors, d.vector_counts, strict=True):
            own = (
                totals
                if count == f.vector_columns or first < 0
                else totals.narrow(2, first * d.hidden, count * d.hidden)
            )
            found.append(None if first < 0 else own.sum(0).view(vector.shape))
        return [*found, *d_initial]
