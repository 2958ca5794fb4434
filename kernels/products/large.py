"""Running a large call's products: from its tensors to the numbers that `large_lists.py` asks for.

Only autocast, padding and an input that is not time-major need copies, and none of them outlives the call.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call import Call, Signature
from ..addresses import Addresses, address
from . import large_lists
from .product import Product, RunProducts


class LayerTensors(NamedTuple):
    """Those of a backward pass that may need a copy. The weights have a tensor for each direction."""

    x: Tensor
    initial: Tensor | None  # the whole stack's first state
    w_ih: Sequence[Tensor]
    d_matrices: Sequence[Tensor]  # of W_ih, W_hh and any W_hr, in turn; empty if they are not wanted
    dx: Tensor | None


class LargeProducts:
    """Of one layer."""

    def __init__(self, stack: Signature, index: int, prepare: Callable[[list[Product]], RunProducts]) -> None:
        s = self._signature = stack.of_layer(index)
        self._index, self._prepare, self._is_batch_first = index, prepare, stack.batch_first and index == 0
        self._d_pre_bytes = s.directions * s.cell.slots * s.hidden * s.dtype.itemsize  # these two of a row
        self._y_bytes = s.directions * s.width * s.dtype.itemsize
        # A product of one 16-bit type cannot be written in the other, as autocast may ask.
        self._dx_type, self._d_weights_type = (
            dtype if dtype == s.dtype else torch.float32 for dtype in (s.input_dtype, s.weight_dtype)
        )
        self._has_recurrent_gradient = large_lists.has_recurrent_gradient(s)
        self._gradients = cache(self._prepare_gradients)

    @cached_property
    def _projections(self) -> RunProducts:
        return self._prepare(large_lists.projections(self._signature))

    def _prepare_gradients(self, of_weights: bool, of_input: bool) -> RunProducts:
        products = large_lists.weight_gradients(self._signature, self._d_weights_type) if of_weights else []
        return self._prepare(products + [large_lists.input_gradient(self._signature, self._dx_type)] * of_input)

    def _input_matrix(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Cast and made time-major in a single copy, if it needs either. With `lengths`, its padding is zeros."""
        if self._is_batch_first:
            x = x.transpose(0, 1)
        if lengths is not None:
            x = torch.where((torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None], x, 0)
        if x.dtype != self._signature.dtype or not x.is_contiguous():
            x = torch.empty(x.shape, dtype=self._signature.dtype, device=x.device).copy_(x)
        return x

    def _cast_weights(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        s = self._signature
        return weights if s.weight_dtype == s.dtype else [each.to(s.dtype) for each in weights]

    def project(self, stream: int, rows: int, x: Tensor, w_ih: Sequence[Tensor], projected_at: int) -> None:
        x, w_ih = self._input_matrix(x), self._cast_weights(w_ih)
        self._projections((rows, x.data_ptr(), projected_at, *map(address, w_ih)), stream)

    def find_gradients(
        self, stream: int, call: Call, rows: int, tensors: LayerTensors, y_at: int, saved_at: Addresses, at: Addresses
    ) -> None:
        """`saved_at` and `at` are the layer's `Saved` and `Gradients`."""
        s, batch, (x, initial, w_ih, d_matrices, dx) = self._signature, call.batch, tensors
        if not d_matrices and dx is None:
            return
        initial_at, written = (0,) * s.directions, d_matrices
        if d_matrices:
            x = self._input_matrix(x, None if s.packed else call.sequences.lengths)  # padding may hold NaN
            if initial is not None:
                initial = initial if initial.dtype == s.dtype else initial.to(s.dtype)
                first = initial.data_ptr() + self._index * batch * self._y_bytes
                initial_at = (first, first + batch * self._y_bytes // 2)[: s.directions]
            if self._d_weights_type != s.weight_dtype:
                written = [torch.empty_like(each, dtype=torch.float32) for each in d_matrices]
        written_dx: Any = dx
        if dx is not None:
            w_ih = self._cast_weights(w_ih)
            written_dx = dx if self._dx_type == s.input_dtype else torch.empty_like(dx, dtype=torch.float32)

        (d_pre_at, d_projection_at, _), step_bytes = at[-3:], batch * self._d_pre_bytes
        given = (
            *(rows, batch, rows - batch, x.data_ptr(), 0 if dx is None else written_dx.data_ptr()),
            *(d_pre_at, d_pre_at + step_bytes, d_pre_at + rows * self._d_pre_bytes - step_bytes),
            *(y_at, y_at + batch * self._y_bytes, *saved_at[2:], d_projection_at),
            *(*initial_at, *map(address, w_ih), *map(address, written)),
        )
        self._gradients(bool(d_matrices), dx is not None)(given, stream)

        if written is not d_matrices:
            for target, wide in zip(d_matrices, written, strict=True):
                target.copy_(wide)
        if dx is not None and written_dx is not dx:
            dx.copy_(written_dx)
        if not self._has_recurrent_gradient:
            for d_w_hh in d_matrices[s.directions : 2 * s.directions]:
                d_w_hh.zero_()
