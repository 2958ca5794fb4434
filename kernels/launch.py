"""Launching a kernel with little Python: Triton's own lookup costs more than a short layer takes to run."""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from .device import active_driver

_compiled: dict[tuple[Any, ...], Any] = {}


class Constants(str):
    """A dataclass's fields as one compile-time argument.

    Triton hashes such an argument by its text and, when a compilation hook is set, writes it as JSON: hence a string.
    """

    def __new__(cls, fields: Any, **functions: Any) -> "Constants":
        self = super().__new__(cls, f"{fields} {[function.cache_key for function in functions.values()]}")
        vars(self).update({name: tl.constexpr(value) for name, value in vars(fields).items()}, **functions)
        return self


class Variant:
    """A kernel with its compile-time arguments. Every kernel takes three sizes, then tensors, then those."""

    def __init__(self, kernel: Any, constants: tuple[Any, ...], warps: int, cooperative: bool) -> None:
        self.kernel, self.constants = kernel, constants
        self.options = {"num_warps": warps, "launch_cooperative_grid": cooperative}

    def bind(self, grid: tuple[int, int], *tensors: Any) -> Callable[[int, int, int], None]:
        """A function of the sizes that launches the kernel. Compiles it, if need be."""
        driver, arguments = active_driver(), tensors + self.constants
        key = (self, driver, driver.get_current_device(), *_specialization(tensors))
        if (compiled := _compiled.get(key)) is None:
            compiled = _compiled[key] = self.kernel.warmup(0, 0, 0, *arguments, grid=grid, **self.options)
        run = compiled[(*grid, 1)]
        return lambda first, second, third: run(first, second, third, *arguments)


def _specialization(tensors: tuple[Any, ...]) -> list[Any]:
    """What Triton compiles into a kernel about each argument: its presence, type and alignment."""
    facts: list[Any] = []
    for each in tensors:
        if each is None:
            facts.append(None)
        elif isinstance(each, tuple):
            facts += _specialization(each)
        else:
            facts += (each.dtype, each.data_ptr() % 16 == 0)
    return facts
