"""Launching a kernel with little Python: Triton's own lookup costs more than a short layer takes to run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton.language as tl
from triton.runtime import driver


class Constants(str):
    """A named tuple's fields as one compile-time argument.

    Triton hashes such an argument by its text and, when a compilation hook is set, writes it as JSON: hence a string.
    """

    def __new__(cls, fields: Any, **functions: Any) -> "Constants":
        self = super().__new__(cls, f"{fields} {[function.cache_key for function in functions.values()]}")
        vars(self).update({name: tl.constexpr(value) for name, value in fields._asdict().items()}, **functions)
        return self


class Variant:
    """A kernel with its compile-time arguments. Every kernel takes three sizes, then tensors, then those."""

    def __init__(self, kernel: Any, constants: tuple[Any, ...], warps: int, cooperative: bool) -> None:
        self.kernel, self.constants = kernel, constants
        self.options = {"num_warps": warps, "launch_cooperative_grid": cooperative, "enable_fp_fusion": True}
        if cooperative:  # a block has its SM to itself, so ptxas must not spill to make room for a second
            self.options["maxnreg"] = 255
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def bind(self, grid: tuple[int, int], *tensors: Any) -> Callable[[int, int, int], None]:
        """A function of the sizes that launches the kernel on the current stream. Compiles it, if need be."""
        active, arguments = driver.active, tensors + self.constants
        device = active.get_current_device()
        key = (active, device, *_specialization(tensors))
        if (compiled := self.compiled.get(key)) is None:
            compiled = self.compiled[key] = self.kernel.warmup(0, 0, 0, *arguments, grid=grid, **self.options)
        return partial(_launch, compiled, (*grid, 1), active.get_current_stream(device), arguments)


def _launch(compiled: Any, grid: tuple[int, int, int], stream: int, arguments: tuple[Any, ...], *sizes: int) -> None:
    compiled[grid](*sizes, *arguments, stream=stream)


def _specialization(tensors: tuple[Any, ...]) -> list[Any]:
    """What Triton compiles into a kernel about each argument: its presence, type and alignment."""
    facts: list[Any] = []
    pending = list(tensors)
    for each in pending:  # which grows: a call for each nested tuple would take twice as long
        if each is None:
            facts.append(None)
        elif isinstance(each, tuple):
            facts.append(len(each))
            pending += each
        else:
            facts += (each.dtype, not each.data_ptr() & 15)
    return facts
