"""Compiling the resident time loops."""

from functools import cached_property
from typing import Any

from ..plan import Plan, Resident
from ..step.arguments import Types
from ..triton_internals import INT32, Constants, Kernel
from .one_block import backward as one_block_backward
from .one_block import forward as one_block_forward
from .several_blocks.backward import resident_backward
from .several_blocks.exchange import CHUNK_VALUES
from .several_blocks.forward import resident_forward


class ResidentLoops:
    def __init__(self, types: Types, tiling: Resident) -> None:
        self.types, self.tiling, self.directions = types, tiling, types.signature.directions

    def _compile(self, function: Any, *arguments: Any) -> Kernel:
        t, shared = self.types, self.tiling.blocks > 1
        types = (INT32, INT32, *arguments, t.scratch if shared else None)
        constants = (t.stages[0], Constants(self.tiling))
        return Kernel(function, types, constants, self.tiling.warps, cooperative=shared, all_registers=True)

    @cached_property
    def forward_kernel(self) -> Kernel:
        t = self.types
        function = one_block_forward.resident_forward if self.tiling.blocks == 1 else resident_forward
        return self._compile(function, t.rows, t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)

    @cached_property
    def backward_kernel(self) -> Kernel:
        t = self.types
        function = one_block_backward.resident_backward if self.tiling.blocks == 1 else resident_backward
        return self._compile(function, t.weights, t.sequences, t.states, t.states, t.saved, t.gradients)

    def scratch_words(self, plan: Plan, batch: int, backward: bool) -> tuple[int, int]:
        """The mailboxes, all of which must start as zeros. Backward, each block has a message of its own."""
        tiling = self.tiling
        if tiling.blocks == 1:
            return 0, 0
        message = (tiling.blocks if backward else 1) * tiling.chunks * CHUNK_VALUES.value
        words = plan.groups * self.directions * tiling.tiles * 2 * message
        return words, words

    def vector_rows(self, plan: Plan, batch: int) -> int:
        return plan.groups * self.tiling.samples
