"""A compiled kernel's machine code: its instructions, registers, spills and time loop. Needs no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import triton

SHOWN = ("HMMA", "MUFU", "BAR", "LDG", "STG", "LDS", "LDSM", "STS", "STSM", "SHFL", "REDUX", "LDL", "STL")
SCOREBOARDS = 6

# An address, perhaps a predicate, the text, and the two halves of the encoding.
_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:(@\S+) )?(.*?)\s*;\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/")


@dataclass(frozen=True)
class Instruction:
    """With the schedule that ptxas wrote into it. A scoreboard is a counter that stands for results still to come."""

    address: int
    text: str  # without the predicate
    stall: int = 1  # cycles before the warp's next instruction
    result_board: int | None = None  # busy until the result is written
    operand_board: int | None = None  # busy until the operands have been read
    waits_for: tuple[int, ...] = ()  # scoreboards
    predicate: str = ""

    @cached_property
    def name(self) -> str:
        return self.text.split()[0].split(".")[0]

    @cached_property
    def modifiers(self) -> list[str]:
        return self.text.split()[0].split(".")[1:]

    @property
    def reloads_blank(self) -> bool:
        """Only a wavefront's wait for its input has volatile loads."""
        return self.name == "LDG" and "SYS" in self.modifiers

    @cached_property
    def branch_target(self) -> int | None:
        return int(found[1], 16) if (found := re.match(r"BRA.*0x([0-9a-f]+)", self.text)) else None


@lru_cache(maxsize=8)
def _dump(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _decode(address: str, predicate: str, text: str, upper_half: str) -> Instruction:
    # From bit 105 of 128: four bits of stall, one to yield, three for each of two scoreboards, and a mask of waits.
    control = int(upper_half, 16) >> 41
    result, operand = (board if board < SCOREBOARDS else None for board in (control >> 5 & 7, control >> 8 & 7))
    waits = tuple(board for board in range(SCOREBOARDS) if control >> 11 + board & 1)
    return Instruction(int(address, 16), text, control & 15, result, operand, waits, predicate)


def disassemble(cubin: bytes) -> list[Instruction]:
    return [_decode(*line) for line in _LINE.findall(_dump(cubin))]


def loops(code: Sequence[Instruction]) -> list[list[Instruction]]:
    """Those that lie wholly within this code. Each ends with its branch back."""
    position = {each.address: index for index, each in enumerate(code)}
    return [
        list(code[position[each.branch_target] : index + 1])
        for index, each in enumerate(code)
        if each.branch_target is not None and code[0].address <= each.branch_target < each.address
    ]


def _matrix_loops(code: Sequence[Instruction]) -> list[list[Instruction]]:
    return [loop for loop in loops(code) if any("MMA" in each.name for each in loop)]


def _reloads(loop: Sequence[Instruction]) -> int:
    return sum(each.reloads_blank for each in loop)


def time_loop(code: Sequence[Instruction]) -> list[Instruction]:
    """The shortest loop with a matrix instruction, other than a wavefront's relay. Empty if there is none."""
    return min(_matrix_loops(code), key=lambda loop: (_reloads(loop), len(loop)), default=[])


def relay_loop(code: Sequence[Instruction]) -> list[Instruction]:
    """Of a wavefront's kernel. It waits for more values than the time loop does."""
    return max(_matrix_loops(code), key=_reloads)


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop: list[str]  # the shortest loop with a matrix instruction, as SASS

    @property
    def mix(self) -> Counter[str]:
        return Counter(re.split(r"[ .]", text)[0] for text in self.loop)

    def __str__(self) -> str:
        mix = " ".join(f"{name}={self.mix[name]}" for name in SHOWN if self.mix[name])
        sizes = f"registers={self.registers} spilled={self.spilled_bytes} shared={self.shared_bytes}"
        return f"{sizes} loop={len(self.loop)} {mix}"


def resources(kernel: Any) -> Resources:
    cubin = kernel.asm["cubin"]
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(cubin))[0]
    loop = [each.text for each in time_loop(disassemble(cubin))]
    return Resources(int(registers), int(stack), kernel.metadata.shared, loop)
