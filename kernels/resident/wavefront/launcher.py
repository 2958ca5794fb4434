"""Compiling and launching wavefronts.

A pass's scratch memory holds each layer's mailboxes, then the narrow buffer of each `Handover`, then the wide ones.
"""

from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from ....call import Call
from ....definitions.cell import Weights
from ...addresses import Addresses
from ...plan import Plan, relay_of
from ...triton_internals import INT32, Constants, Kernel, Pointer
from ..launcher import ResidentLoops
from . import roles
from .blanks import blank_word

ALIGNING_ROWS = roles.ALIGNING_ROWS.value
MOST_HANDOVER_BYTES = 2**29  # a longer call runs fewer layers at once, rather than run out of memory


class WavefrontLoops(ResidentLoops):
    def _compile_roles(self, function: Any, backward: bool, *arguments: Any) -> Kernel:
        t, tiling = self.types, self.tiling
        between = ((t.rows, t.rows, Pointer(torch.bool)),) * (tiling.layers - 1)
        wave = roles.Wave(INT32, INT32, INT32, INT32, 1.0, t.rows, t.rows)
        weights = Weights._make([each and each * tiling.layers for each in t.weights])
        types = (weights, wave, between, INT32, INT32, *arguments, t.scratch)
        constants = (t.stages[0], Constants(tiling), self.link, Constants(relay_of(t.signature, tiling, backward)))
        return Kernel(function, types, constants, tiling.warps, cooperative=True)

    @cached_property
    def forward_kernel(self) -> Kernel:
        t = self.types
        arguments = (t.rows, None, t.sequences, t.states, t.states, t.outputs, t.saved)
        return self._compile_roles(roles.wavefront_forward, False, *arguments)

    @cached_property
    def backward_kernel(self) -> Kernel:
        t = self.types
        arguments = (None, t.sequences, t.states, t.states, t.saved, t.gradients)
        return self._compile_roles(roles.wavefront_backward, True, *arguments)


class _Launch(NamedTuple):
    layers: int
    grid: tuple[int, int]
    pick: Any  # makes the kernels' `Weights` from the addresses of the stack's, given twice over


class Wavefront:
    """One pass of a stack at one batch size: a launch for each `plan.layers` of its layers, and one for the rest."""

    def __init__(self, loops: WavefrontLoops, plan: Plan, batch: int, vector_words: int, backward: bool) -> None:
        s = loops.types.signature
        self._loops, self._backward, self._all_layers = loops, backward, s.layers
        self.layers, self.blank = plan.layers, blank_word(s.dtype == torch.float16)
        self._mailbox_words = loops.scratch_words(plan, batch, backward)[0]  # these two of a layer
        self._vector_words = vector_words
        self._narrow_bytes = s.hidden * s.dtype.itemsize  # these two of a row
        self._wide_bytes = (s.cell.slots if backward else s.cell.gates) * self._narrow_bytes
        self._first_narrow = 4 * plan.layers * self._mailbox_words
        self._nothing_between = ((0, 0, 0),) * (loops.tiling.layers - 1)
        self._with_fewer = None
        if plan.layers > 1:
            self._with_fewer = Wavefront(loops, plan._replace(layers=plan.layers - 1), batch, vector_words, backward)
        self.launches: dict[int, _Launch] = {}  # by the top layer's index
        names = s.weight_names
        for bottom in range(0, s.layers, plan.layers):
            layers = min(plan.layers, s.layers - bottom)
            top = bottom + layers - 1
            # The kernels take a fixed number of layers, from the top down. Those that they ignore wrap around.
            starts = {name: (s.layers + top) * len(names) + offset for offset, name in enumerate(names)}
            length = loops.tiling.layers * len(names)
            fields = {name: slice(start, start - length, -len(names)) for name, start in starts.items()}
            grid = (plan.grid[0], layers + (layers - 1) * plan.relay_rows)
            self.launches[top] = _Launch(layers, grid, itemgetter(*[fields.get(name, 0) for name in Weights._fields]))

    def within_budget(self, rows: int) -> "Wavefront":
        """On the same kernels, with as many layers at once as the memory for a call of so many rows allows."""
        if (
            self._with_fewer
            and (self.layers - 1) * rows * (self._narrow_bytes + self._wide_bytes) > MOST_HANDOVER_BYTES
        ):
            return self._with_fewer.within_budget(rows)
        return self

    def _wide_offset(self, down: int, rows: int) -> int:
        """In bytes, from the start of the scratch memory."""
        rows += -rows % ALIGNING_ROWS
        return self._first_narrow + rows * ((self.layers - 1) * self._narrow_bytes + down * self._wide_bytes)

    def scratch_words(self, rows: int) -> int:
        """All of which must start blank."""
        return self._wide_offset(self.layers - 1, rows) // 4

    def launch(
        self,
        top: int,
        stream: int,
        call: Call,
        rows: int,
        weights_at: Addresses,
        between_at: tuple[Addresses, ...],
        arguments: tuple[Any, ...],
    ) -> None:
        """`arguments` are those of the top layer's own time loop. `between_at` has each `Between` from there down.

        It may end early, and then the rest are null.
        """
        (layers, grid, pick), scratch_at, nothing = self.launches[top], arguments[-1], self._nothing_between
        buffers = (scratch_at + self._first_narrow, scratch_at + self._wide_offset(0, rows))
        wave = (layers, rows, self._mailbox_words, self._vector_words, call.dropout_scale, *buffers)
        kernel = self._loops.backward_kernel if self._backward else self._loops.forward_kernel
        kernel.launch(grid, stream, (pick(weights_at * 2), wave, (between_at + nothing)[: len(nothing)], *arguments))

    def _down(self, index: int) -> int:
        """From the top layer of its launch to this one."""
        return min(index - index % self.layers + self.layers, self._all_layers) - 1 - index

    def gradients_of(self, index: int, of_launch: Addresses, scratch_at: int, rows: int) -> Addresses:
        """The layer's `Gradients`, with what its time loop has written."""
        pre_at, projection_at, vectors_at = of_launch[-3:]
        down = self._down(index)
        if index % self.layers:
            pre_at = scratch_at + self._wide_offset(down, rows)
        return of_launch[:-3] + (pre_at, projection_at, vectors_at and vectors_at + 4 * down * self._vector_words)
