"""Every private Triton API that the package runs on.

Triton's own launch path looks at each argument to find its compiled kernel, which takes longer than a short layer
runs. So a kernel is compiled once from its arguments' types, and launched with plain addresses.
"""

import hashlib
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from triton import knobs
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime import driver

from ..call import KernelError

# Stand-ins for sizes: Triton takes an integer's type from its value, and specialises on 1 and on multiples of 16.
INT32, INT64 = 3, 2**32 + 3
_hooks = knobs.runtime
barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.6 has only the second name


@gluon.jit
def keep_alive(allocation: gl.shared_memory_descriptor) -> None:
    """Counts as a use of this shared memory, so that the compiler gives it to nothing else until here."""
    allocation._keep_alive()


def active_driver() -> Any:
    return driver.active


def is_interpreted() -> bool:
    return bool(knobs.runtime.interpret)


class Pointer:
    """Stands in for an address when a kernel is compiled. `aligned` promises a multiple of 16 bytes."""

    def __init__(self, dtype: torch.dtype, aligned: bool = True) -> None:
        self.dtype, self.aligned = dtype, aligned

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1


class Constants(str):
    """The fields of a named tuple or two, and some device functions, as one compile-time argument.

    Triton hashes such an argument by its text and, when a compilation hook is set, writes it as JSON: hence a string.
    """

    def __new__(cls, fields: Any, more: Any = None, **functions: Any) -> "Constants":
        text = f"{fields} {more} {[function.cache_key for function in functions.values()]}"
        self = super().__new__(cls, type(fields).__name__ + hashlib.sha256(text.encode()).hexdigest()[:24])
        values = fields._asdict() | (more._asdict() if more else {})
        vars(self).update({name: tl.constexpr(value) for name, value in values.items()}, **functions)
        return self


def as_device_function(function: Callable[..., Any], names: Mapping[str, Any]) -> Any:
    """A plain function and the functions that it calls, for Triton to compile. `names` replace its globals."""
    scope = function.__globals__ | dict(names)
    for name in function.__code__.co_names:
        if isinstance(scope.get(name), FunctionType):
            scope[name] = as_device_function(scope[name], names)
    return triton.jit(FunctionType(function.__code__, scope))


def describe(error: Exception) -> str:
    """Triton's messages start with pages of source or IR, and end with the cause."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "fatal" in line or "error" in line.lower()] or lines or [""]
    return f"{type(error).__name__}: {causes[-1]}"


class Kernel:
    """A kernel compiled for the current device. Its compile-time arguments come last, and `launch` leaves them out."""

    def __init__(
        self,
        function: Any,
        types: tuple[Any, ...],
        constants: tuple[Any, ...],
        warps: int,
        cooperative: bool = False,
        registers: int | None = None,
    ) -> None:
        options = {"num_warps": warps, "launch_cooperative_grid": cooperative, "enable_fp_fusion": True}
        if cooperative or registers:  # or ptxas may spill, to make room for another block on the SM
            options["maxnreg"] = registers or 255
        try:
            self.compiled = function.warmup(*types, *constants, grid=(1,), **options)
            self.run = self.compiled.run  # builds Triton's launcher and loads the binary
        except Exception as error:
            raise KernelError(f"{function.__name__} could not be compiled ({describe(error)})") from error
        self.constants, self.cluster = constants, 1
        self._without_hooks = (self.compiled.function, self.compiled.packed_metadata, None, None, None)

    def launch_in_clusters(self, blocks: int, extra_bytes: int) -> int:
        """From now on, and with that much more shared memory. Returns how many clusters the device runs at once.

        Triton's `num_ctas` would spread each tensor over a cluster, so only its launcher is told.
        """
        compiled, self.cluster = self.compiled, blocks
        shared = triton.cdiv(compiled.metadata.shared, 128) * 128 + extra_bytes
        compiled.packed_metadata = (compiled.metadata.num_warps, blocks, shared)
        self._without_hooks = (compiled.function, compiled.packed_metadata, None, None, None)
        try:  # asking also allows the kernel that memory, and clusters of more than eight
            return int(driver.active.utils.cuOccupancyMaxActiveClusters(compiled.function, shared, blocks))
        except Exception as error:
            raise KernelError(f"{compiled.name} cannot run in clusters of {blocks} ({describe(error)})") from error

    def launch(self, grid: tuple[int, int], stream: int, arguments: tuple[Any, ...]) -> None:
        if self.cluster > 1:  # Triton's launcher counts clusters
            grid = (grid[0] // self.cluster, grid[1])
        enter, leave = _hooks.launch_enter_hook, _hooks.launch_exit_hook
        try:
            if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):  # a profiler is listening
                self.compiled[(*grid, 1)](*arguments, *self.constants, stream=stream)
            else:
                self.run(*(grid + (1, stream) + self._without_hooks + arguments + self.constants))
        except Exception as error:  # the driver's refusal, or a newer Triton's launcher that takes other arguments
            raise KernelError(f"{self.compiled.name} could not be launched ({describe(error)})") from error


@triton.jit
def _nothing() -> None:
    pass


def clusters_at_once(blocks: int, shared_bytes: int) -> int:
    """With a block on each SM. A cluster cannot span the chip's groups of SMs, whose sizes differ from chip to chip."""
    try:
        return Kernel(_nothing, (), (), 4).launch_in_clusters(blocks, shared_bytes)
    except KernelError:  # as on a partition of a GPU that is smaller than the cluster
        return 0
