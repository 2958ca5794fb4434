"""Compiling the resident time loops."""

from functools import cached_property
from typing import Any

from ..plan import Plan, Resident
from ..step.arguments import Types
from ..triton_internals import INT32, Constants, Kernel
from .one_block import backward as one_block_backward
from .one_block import forward as one_block_forward
from .several_blocks import backward as several_blocks_backward
from .several_blocks import cluster, through_l2, within_cluster
from .several_blocks import forward as several_blocks_forward
from .several_blocks.mailboxes import CHUNK_VALUES

LINK_FUNCTIONS = ("open_link", "close_link", "peek", "send_h", "receive_h", "send_dh", "receive_dh")


class ResidentLoops:
    def __init__(self, types: Types, tiling: Resident) -> None:
        self.types, self.tiling, self.directions = types, tiling, types.signature.directions

    @property
    def link(self) -> Constants:
        """Between the blocks that share a layer."""
        link = within_cluster if self.tiling.in_cluster else through_l2
        return Constants(self.tiling, **{name: getattr(link, name) for name in LINK_FUNCTIONS})

    def _compile(self, function: Any, backward: bool, *arguments: Any) -> Kernel:
        t, tiling = self.types, self.tiling
        types = (INT32, INT32, *arguments, t.scratch if tiling.uses_mailboxes else None)
        constants = (t.stages[0], Constants(tiling), *[self.link] * (tiling.blocks > 1))
        kernel = Kernel(function, types, constants, tiling.warps, cooperative=tiling.uses_mailboxes, registers=255)
        if tiling.in_cluster:
            slot_bytes = within_cluster.slot_bytes(Constants(tiling), backward)
            kernel.launch_in_clusters(tiling.blocks, cluster.region_bytes(slot_bytes, tiling.tiles))
        return kernel

    @cached_property
    def forward_kernel(self) -> Kernel:
        t, module = self.types, one_block_forward if self.tiling.blocks == 1 else several_blocks_forward
        arguments = (t.rows, t.weights, t.sequences, t.states, t.states, t.outputs, t.saved)
        return self._compile(module.resident_forward, False, *arguments)

    @cached_property
    def backward_kernel(self) -> Kernel:
        t, module = self.types, one_block_backward if self.tiling.blocks == 1 else several_blocks_backward
        arguments = (t.weights, t.sequences, t.states, t.states, t.saved, t.gradients)
        return self._compile(module.resident_backward, True, *arguments)

    def scratch_words(self, plan: Plan, batch: int, backward: bool) -> tuple[int, int]:
        """The mailboxes, all of which must start as zeros. Backward, each block has a message of its own."""
        tiling = self.tiling
        if not tiling.uses_mailboxes:
            return 0, 0
        message = (tiling.blocks if backward else 1) * tiling.chunks * CHUNK_VALUES.value
        words = plan.groups * self.directions * tiling.tiles * 2 * message
        return words, words

    def vector_rows(self, plan: Plan, batch: int) -> int:
        return plan.groups * self.tiling.samples
