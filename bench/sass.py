"""Registers, spills and the time loop's instructions in a compiled kernel. Needs no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import triton

SHOWN = ("HMMA", "MUFU", "BAR", "LDG", "STG", "LDS", "LDSM", "STS", "STSM", "SHFL", "REDUX", "LDL", "STL")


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
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", dump)]
    jumps = [(int(target[1], 16), at) for at, text in code if (target := re.match(r"BRA.*0x([0-9a-f]+)", text))]
    loops = [[text for at, text in code if first <= at <= last] for first, last in jumps]
    loop = min((loop for loop in loops if any("MMA" in text for text in loop)), key=len, default=[])
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", dump)[0]
    return Resources(int(registers), int(stack), kernel.metadata.shared, loop)
