"""Compiling the streamed time loops, and the single step."""

from functools import cache, cached_property
from typing import Any

import torch

from ..plan import Plan, Streamed, step_products
from ..step.arguments import Types, make_form
from ..triton_internals import INT32, Constants, Kernel
from .backward import streamed_backward
from .forward import single_step, streamed_forward
from .layout import make_layout


class StreamedLoops:
    def __init__(self, types: Types, tiling: Streamed) -> None:
        s, self.types, self.tiling = types.signature, types, tiling
        self.single_step_kernel = cache(self._compile_single_step)  # under autocast, layers differ in their input
        self.products = {backward: step_products(s, tiling, backward) for backward in (False, True)}
        self.layouts = {backward: make_layout(s, products) for backward, products in self.products.items()}

    def _compile(self, function: Any, backward: bool, *arguments: Any) -> Kernel:
        t, s = self.types, self.types.signature
        projection = Constants(make_form(s, 0)._replace(hidden=s.width, gates=1)) if s.projected else None
        pairs = zip(self.products[backward], self.layouts[backward].areas, strict=True)
        products = tuple(Constants(product, areas) for product, areas in pairs)
        constants = (t.stages, projection, products, Constants(self.tiling))
        return Kernel(function, (INT32, INT32, *arguments, t.scratch), constants, self.tiling.warps, cooperative=True)

    @cached_property
    def forward_kernel(self) -> Kernel:
        t = self.types
        types = (t.rows, t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)
        return self._compile(streamed_forward, False, *types)

    @cached_property
    def backward_kernel(self) -> Kernel:
        t = self.types
        return self._compile(streamed_backward, True, t.weights, t.sequences, t.states, t.states, t.saved, t.gradients)

    def _compile_single_step(self, input_dtype: torch.dtype) -> Kernel:
        t = self.types
        types = (INT32, INT32, t.input(input_dtype), t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)
        constants = (t.input_vector, t.stages[0], Constants(self.tiling))
        return Kernel(single_step, types, constants, self.tiling.warps)

    def scratch_words(self, plan: Plan, batch: int, backward: bool) -> tuple[int, int]:
        """Only the counters must start as zeros."""
        layout = self.layouts[backward]
        return layout.words(batch), layout.counter_words

    def vector_rows(self, plan: Plan, batch: int) -> int:
        return batch
