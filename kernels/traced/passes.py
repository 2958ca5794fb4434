"""A traced cell's two passes. Each is one time loop, with the products over all rows before or after it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...call import Sequences
from ...torch_internals import is_lazy
from ..addresses import Addresses, addresses, all_dense, dense, strided_gradient
from ..plan import Plan, Resident
from ..triton_internals import active_driver
from .description import Description, Formulas
from .launcher import NO_GRADIENTS, ResidentTraced, StreamedTraced
from .products import TracedProducts

_NULL_GRADIENTS, _NULL_SAVED = (0,) * len(NO_GRADIENTS), (0, 0, 0, 0)


@lru_cache(256)
def _loops(description: Description, formulas: Formulas, tiling: Any, driver: Any) -> ResidentTraced | StreamedTraced:
    return (ResidentTraced if isinstance(tiling, Resident) else StreamedTraced)(description, formulas, tiling)


def _dense(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Addresses]:
    return all_dense(tensors, aligned=True, vetted=not any(map(is_lazy, tensors)))


class Passes:
    """For one batch size. Make it with the device current. Both loops compile now, to fail before either runs.

    `reread` picks those of forward's tensors that backward takes too.
    """

    def __init__(self, description: Description, formulas: Formulas, plan: Plan, batch: int) -> None:
        d, driver = description, active_driver()
        self.description, self.formulas, self.grid, self.batch = d, formulas, plan.grid, batch
        loops, self.is_resident = _loops(d, formulas, plan.tiling, driver), isinstance(plan.tiling, Resident)
        self.kernels = [loops.kernel(backward) for backward in (False, True)[: 1 + d.differentiable]]
        self.scratch_words = [loops.scratch_words(plan, batch, backward) for backward in (False, True)]
        self.sum_words, self.vector_rows = loops.sum_words, loops.vector_rows(plan, batch)
        self.products, self.width = TracedProducts(d, formulas), d.heads * d.hidden
        self.current_stream, self.device_index = driver.get_current_stream, driver.get_current_device()
        self.first_weight = 2 if d.features else int(d.inputs > 0)
        self.first_state = self.first_weight + bool(d.gates) + len(d.vector_counts)
        self.reread = slice(0 if d.features else self.first_weight, self.first_state)

        # Each address among the kernels' `Weights`, as the index of its tensor and the bytes from that one's start.
        head_bytes = sum(d.gates) * d.hidden**2 * d.weight_dtype.itemsize
        vectors = list(zip(d.vector_counts, d.vector_dtypes, strict=True))
        self.head_offsets = [head * head_bytes for head in range(d.heads * bool(d.gates))]
        self.vector_offsets = [
            (bool(d.gates) + index, k * d.hidden * dtype.itemsize)
            for index, (count, dtype) in enumerate(vectors)
            for k in range(count)
        ]
        sizes = [self.products.projected * d.features * d.dtype.itemsize] * (d.features > 0)
        sizes += [d.heads * head_bytes] * bool(d.gates) + [
            count * self.width * dtype.itemsize for count, dtype in vectors
        ]
        self.parameter_sizes = [(size, d.device) for size in sizes]

    def _weights_at(self, at: Sequence[int]) -> tuple[Any, ...]:
        heads = tuple([at[0] + offset for offset in self.head_offsets])
        return 0, heads, 0, 0, 0, tuple([at[index] + offset for index, offset in self.vector_offsets])

    def _of_states(self, returned: Sequence[Tensor | None]) -> Addresses:
        at = [0] * len(self.description.state_dtypes)
        for index, address in zip(self.description.returned, addresses(returned), strict=False):
            at[index] = address
        return tuple(at)

    def _launch(
        self,
        backward: bool,
        like: Tensor,
        stream: int,
        steps: int,
        sequences: Sequences,
        *,
        weights: Sequence[int],
        states: tuple[Addresses, Addresses],
        saved: Addresses,
        inputs: int = 0,
        output: int = 0,
        gradients: Addresses = _NULL_GRADIENTS,
    ) -> None:
        (words, cleared), scratch, sums = self.scratch_words[backward], None, None
        if words:
            scratch = (like.new_zeros if cleared == words else like.new_empty)(words, dtype=torch.float32)
            if 0 < cleared < words:
                scratch[:cleared].zero_()
        if self.sum_words:
            sums = like.new_full((steps * self.batch * self.sum_words,), -1, dtype=torch.int32)
        at = addresses((*sequences, sums, scratch))
        shared, outputs = (self._weights_at(weights), at[:-1], *states), (output, 0, 0)
        if not self.is_resident:
            arguments: tuple[Any, ...] = (inputs, *shared, outputs, saved, gradients)
        else:
            arguments = (*shared, saved, gradients) if backward else (inputs, *shared, outputs, saved)
        self.kernels[backward].launch(self.grid, stream, (steps, self.batch, *arguments, at[-1]))

    def empty_results(self, like: Tensor, steps: int) -> list[Tensor]:
        """The output, the final states, and what backward needs: the saved columns and the products' operands."""
        d, rows = self.description, steps * self.batch
        results = [like.new_empty(steps, self.batch, d.outputs * self.width, dtype=d.output_dtype)]
        results += [like.new_empty(self.batch, self.width, dtype=d.state_dtypes[index]) for index in d.returned]
        if d.differentiable:
            results.append(like.new_empty(rows, self.formulas.saved_columns * self.width, dtype=torch.float32))
            results.append(like.new_empty(rows, len(d.gates) * self.width, dtype=d.dtype))
        return results

    def forward(self, steps: int, tensors: Sequence[Tensor], sequences: Sequences) -> list[Tensor]:
        """`tensors` are as `Description` lists them."""
        (tensors, at), stream, rows = _dense(tensors), self.current_stream(self.device_index), steps * self.batch
        inputs, results = tensors[0], self.empty_results(tensors[0], steps)
        if self.description.features:
            inputs = inputs.new_empty(rows, self.products.projected)
            self.products.project((rows, *at[:2], inputs.data_ptr()), stream)
        self._launch(
            *(False, inputs, stream, steps, sequences),
            weights=at[self.first_weight : self.first_state],
            states=(at[self.first_state :], self._of_states(results[1:])),
            saved=(0, *addresses(results[-2:]), 0) if self.description.differentiable else _NULL_SAVED,
            inputs=inputs.data_ptr(),
            output=results[0].data_ptr(),
        )
        return results

    def empty_gradients(self, like: Tensor, steps: int, reread: Sequence[Tensor], needs: Sequence[bool]) -> list[Any]:
        """In the shapes and types of `backward`'s."""
        d, (first_vector, matrices) = self.description, self._empty_matrices(like, reread, needs)
        found = [like.new_empty(steps, self.batch, self.products.projected, dtype=d.dtype)] * (self.reread.start > 0)
        pairs = zip(reread[first_vector:], self.formulas.first_of_vectors, strict=True)
        vectors = [None if first < 0 else like.new_empty(vector.shape, dtype=torch.float32) for vector, first in pairs]
        return [*found, *matrices, *vectors, *self._empty_states(like)]

    def _empty_states(self, like: Tensor) -> list[Tensor]:
        return [like.new_empty(self.batch, self.width, dtype=dtype) for dtype in self.description.state_dtypes]

    def _empty_matrices(self, like: Tensor, reread: Sequence[Tensor], needs: Sequence[bool]) -> tuple[int, list[Any]]:
        """How many of `reread` are matrices, and their gradients."""
        d = self.description
        dtypes = [d.dtype] * (2 if d.features else 0) + [self.products.weight_dtype] * bool(d.gates)
        wanted = zip(reread, dtypes, needs[self.reread], strict=False)
        return len(dtypes), [like.new_empty(each.shape, dtype=dtype) if need else None for each, dtype, need in wanted]

    def _vector_gradient(self, totals: Tensor, vector: Tensor, first: int, count: int) -> Tensor:
        if count < self.formulas.vector_columns:
            totals = totals.narrow(2, first * self.description.hidden, count * self.description.hidden)
        return totals.sum(0).view(vector.shape)

    def backward(
        self,
        steps: int,
        reread: Sequence[Tensor],
        kept: Sequence[Tensor],
        sequences: Sequences,
        upstream: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradients of forward's tensors, from those of the output and the final states.

        One may have another floating type than its tensor, or be None unless it is among the `needs`.
        """
        d, f, batch, rows = self.description, self.formulas, self.batch, steps * self.batch
        if [(each.nbytes, each.device) for each in reread[d.features > 0 :]] != self.parameter_sizes:
            raise RuntimeError("the weights' type, size or device changed between the forward and the backward pass")
        (reread, at), (floats, operands), stream = (
            _dense(reread),
            map(dense, kept),
            self.current_stream(self.device_index),
        )
        _dy, dy_at = (None, (0, 0, 0)) if upstream[0] is None else strided_gradient(upstream[0], steps, batch, False)
        d_final, d_initial = (
            [each if each is None else dense(each) for each in upstream[1:]],
            self._empty_states(floats),
        )
        d_columns, shape = (
            operands.new_empty(steps, batch, self.products.stride),
            (d.heads, f.vector_columns * d.hidden),
        )
        totals = (floats.new_empty if self.is_resident else floats.new_zeros)(self.vector_rows, *shape)
        self._launch(
            *(True, floats, stream, steps, sequences),
            weights=at[2:] if d.features else at,
            states=(self._of_states(d_final), addresses(d_initial)),
            saved=(0, floats.data_ptr(), operands.data_ptr(), 0),
            gradients=(*dy_at, 0, d_columns.data_ptr(), 0, totals.data_ptr()),
        )

        first_vector, found = self._empty_matrices(floats, reread, needs)
        of_input, of_recurrent = found[:2] if d.features else (None, None), found[-1] if d.gates else None
        targets = (*of_input, of_recurrent)
        given = (rows, *(at[:2] if d.features else (0, 0)), *addresses((d_columns, operands, *targets)))
        self.products.gradients(*[each is not None for each in targets])(given, stream)
        if d.inputs and not d.features:
            found.insert(0, d_columns.unflatten(2, (d.heads, -1))[..., : d.inputs * d.hidden].flatten(2))
        for vector, first, count in zip(reread[first_vector:], f.first_of_vectors, d.vector_counts, strict=True):
            found.append(None if first < 0 else self._vector_gradient(totals, vector, first, count))
        return [*found, *d_initial]
