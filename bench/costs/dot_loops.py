"""The loops in which a plain Triton kernel sums a tile's product, piece by piece along its depth."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..loop_model import L2_BYTES_PER_CYCLE, L2_LATENCY, Estimate, replay
from ..sass import Instruction, disassemble, loops

_LANE_BYTES = {"128": 16, "64": 8, "U16": 2, "U8": 1}


@lru_cache(maxsize=64)  # a stack's layers, and many rows, share their kernels
def replay_straight(code: tuple[Instruction, ...], warps: int) -> Estimate:
    """With no branch taken."""
    return replay([each for each in code if each.branch_target is None], warps)


class DotLoop(NamedTuple):
    code: tuple[Instruction, ...]
    warps: int

    @property
    def bytes(self) -> int:
        """That a block reads from L2 in a turn."""
        loads = [each.modifiers for each in self.code if each.name in ("LDG", "LDGSTS")]
        return 32 * self.warps * sum(next((_LANE_BYTES[m] for m in each if m in _LANE_BYTES), 4) for each in loads)

    def cycles(self, stages: int, blocks: int = 1) -> float:
        """For a turn of each of `blocks` blocks on one SM. The model does not follow asynchronous copies, so this does.

        A piece's buffer is taken while the piece is fetched and while it is used, and a pipeline has `stages` - 1.
        """
        issue, transfer = replay_straight(self.code, self.warps * blocks).cycles, self.bytes / L2_BYTES_PER_CYCLE
        is_pipelined = any(each.name == "LDGSTS" for each in self.code)
        return max(issue, blocks * transfer, is_pipelined * (L2_LATENCY + transfer + issue) / (stages - 1))


def _only_multiplies(loop: Sequence[Instruction]) -> bool:
    """A loop over tiles or steps also stores its results."""
    names = {each.name for each in loop}
    return "HMMA" in names and "STG" not in names


def _holds(outer: Sequence[Instruction], inner: Sequence[Instruction]) -> bool:
    """As the loop over the directions holds a product's."""
    return outer is not inner and outer[0].address <= inner[0].address and inner[-1].address <= outer[-1].address


def dot_loops(kernel: Any, code: Sequence[Instruction] | None = None) -> list[DotLoop]:
    """In their order in the kernel or in that part of it."""
    found = [each for each in loops(code or disassemble(kernel.asm["cubin"])) if _only_multiplies(each)]
    innermost = [each for each in found if not any(_holds(each, other) for other in found)]
    return [DotLoop(tuple(each), kernel.metadata.num_warps) for each in innermost]
