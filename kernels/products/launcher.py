"""A layer's products: the kernels of `small.py` with their grids, and the choice of what runs a large call's list."""

from functools import cache, cached_property, partial
from typing import Any

import torch

from ...call import Sequences, Signature
from ...definitions.cell import Weights
from ..device import limits_of
from ..plan import PROJECTION_TILE, cdiv, gradient_tile, most_rows_of_small_call
from ..step.arguments import Types
from ..triton_internals import INT32, INT64, Constants, Kernel, Pointer, active_driver
from . import cublas, small
from .grouped_launcher import GroupedProducts
from .product import Product, RunProducts

CLEARED_AT_ONCE = small.CLEARED_AT_ONCE.value
WARPS = 4
CLEARING_BLOCKS = 512  # enough to reach the memory's bandwidth


@cache
def _grouped_on(device: torch.device, driver: Any) -> GroupedProducts:
    return GroupedProducts(device, limits_of(device).sms)


def prepare_list(signature: Signature, grouped: bool, products: list[Product]) -> RunProducts:
    if grouped:
        return partial(_grouped_on(signature.device, active_driver()).run, products)
    return cublas.Gemms(products, signature.dtype, signature.exact)


def _nulls(types: Any) -> Any:
    return tuple(map(_nulls, types)) if isinstance(types, tuple) else 0


def _clearing_blocks(words: int) -> int:
    return min(cdiv(words, CLEARED_AT_ONCE), CLEARING_BLOCKS)


class Products:
    def __init__(self, types: Types, signature: Signature) -> None:
        """`types` are the whole stack's, so that its layers share their kernels. `signature` is this layer's."""
        s, t, self.types = signature, types, types
        self.most_rows, self.directions, self.jobs = most_rows_of_small_call(s), s.directions, small.JOBS * s.directions
        tile = self._tile = gradient_tile(t.signature)
        self._gate_tiles = cdiv(s.cell.gates * s.hidden, PROJECTION_TILE.columns)
        self._vector_tiles = cdiv(s.cell.gates * s.hidden, small.SUMMED_COLUMNS.value)
        self._feature_tiles = cdiv(s.features, tile.columns)
        self._weight_tiles = s.cell.gates * tile.within(s.hidden, max(s.features, s.width))
        self._input, self._clearing = t.input(s.input_dtype), small.Clearing(t.scratch, INT64, INT32)
        # What the products never read is compiled out, so that calls which differ only in that share their kernels.
        self._w_ih = Weights(t.weights.w_ih, None)
        padding = Sequences(lengths=None if s.packed else t.sequences.lengths)
        saved, gradients = t.saved._replace(halves=None, floats=None), t.gradients._replace(y=None, other_states=None)
        read = (self._input, self._w_ih, padding, t.states[0], t.outputs.y, saved, gradients)
        self._gradient_types = (INT32, INT32, INT32, INT32, *read, t.weights, Pointer(s.input_dtype))
        self._no_gradients = _nulls(self._gradient_types)

    @cached_property
    def project_kernel(self) -> Kernel:
        t = self.types
        types = (INT32, INT32, INT32, self._input, self._w_ih, t.rows, self._clearing)
        constants = (t.input_vector, Constants(PROJECTION_TILE), t.stages[0])
        return Kernel(small.project_input, types, constants, WARPS, registers=255)

    @cached_property
    def gradients_kernel(self) -> Kernel:
        t = self.types
        types = (*self._gradient_types, self._clearing)
        constants = (t.input_vector, Constants(self._tile), t.stages)
        return Kernel(small.parameter_gradients, types, constants, WARPS, registers=255)

    def project_grid(self, rows: int, cleared: int) -> tuple[int, int]:
        return cdiv(rows, PROJECTION_TILE.rows) * self._gate_tiles or _clearing_blocks(cleared), self.directions

    def gradients_grid(self, rows: int, cleared: int) -> tuple[int, int]:
        if not rows:
            return max(self._vector_tiles, _clearing_blocks(cleared)), self.jobs
        return max(self._weight_tiles, cdiv(rows, self._tile.rows) * self._feature_tiles), self.jobs

    def clear(self, stream: int, scratch: int, words: int, bits: int) -> None:
        """For a time loop of a backward pass that no other launch can do it for."""
        grid = (_clearing_blocks(words), self.jobs)
        self.gradients_kernel.launch(grid, stream, (*self._no_gradients, (scratch, words, bits)))
