"""Compiling the streamed time loops, and the single step."""

from functools import cache, cached_property
from typing import Any

import torch

from ..plan import Plan, Streamed, cdiv
from ..step.arguments import Types, make_form
from ..triton_internals import INT32, Constants, Kernel
from .backward import streamed_backward
from .common import COUNTER_WORDS
from .forward import single_step, streamed_forward


class StreamedLoops:
    def __init__(self, types: Types, tiling: Streamed) -> None:
        s, self.types, self.tiling = types.signature, types, tiling
        self.single_step_kernel = cache(self._compile_single_step)  # under autocast, layers differ in their input
        self.counter_words = s.directions * COUNTER_WORDS.value
        self.carried_words = 2 * (s.cell.carried + s.projected) * s.directions * cdiv(max(s.hidden, s.width), 4) * 4

    def _compile(self, function: Any, *arguments: Any) -> Kernel:
        t, s = self.types, self.types.signature
        projection = Constants(make_form(s, 0)._replace(hidden=s.width, gates=1)) if s.projected else None
        constants = (t.stages, projection, Constants(self.tiling))
        return Kernel(function, (INT32, INT32, *arguments, t.scratch), constants, self.tiling.warps, cooperative=True)

    @cached_property
    def forward_kernel(self) -> Kernel:
        t = self.types
        return self._compile(streamed_forward, t.rows, t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)

    @cached_property
    def backward_kernel(self) -> Kernel:
        t = self.types
        return self._compile(streamed_backward, t.weights, t.sequences, t.states, t.states, t.saved, t.gradients)

    def _compile_single_step(self, input_dtype: torch.dtype) -> Kernel:
        t = self.types
        types = (INT32, INT32, t.input(input_dtype), t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)
        constants = (t.input_vector, t.stages[0], Constants(self.tiling))
        return Kernel(single_step, types, constants, self.tiling.warps)

    def scratch_words(self, plan: Plan, batch: int, backward: bool) -> tuple[int, int]:
        """The counters, which must start as zeros, and the carried states."""
        return self.counter_words + batch * self.carried_words, self.counter_words

    def vector_rows(self, plan: Plan, batch: int) -> int:
        return batch
