"""A Triton driver whose device is the simulator."""

import operator
import random
import struct
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver as drivers

from .assemble import Binary, assemble
from .cublas import HANDLE, Cublas
from .parse import parse
from .pointers import span_of, spans_holding
from .scheduler import KernelFault, Launch

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 110: 232448, 120: 101376}
# A cluster's SMs must be of one group. These sizes give the numbers of clusters that an H200 reported.
H200_SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2)


def _runtime_arguments(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _runtime_arguments(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _scalar_bits(kind: str, value: Any) -> int:
    if kind.startswith("fp"):
        return int.from_bytes(struct.pack("<d" if kind == "fp64" else "<f", value), "little", signed=True)
    if kind == "i32" and not -(2**31) <= value < 2**31:
        raise OverflowError(f"{value} does not fit the i32 that the kernel was compiled for")
    return operator.index(value)


def _parameters(types: Any, values: Any) -> tuple[list[int], np.ndarray]:
    """The kernel's parameters as bits, and the address ranges that it may touch."""
    bits, addresses, spans = [], [], set()
    for kind, value in _runtime_arguments(types, values):
        if kind[0] != "*":
            bits.append(_scalar_bits(kind, value))
        elif value is None or isinstance(value, int):
            bits.append(value or 0)
            addresses.append(value or 0)
        else:
            bits.append(value.data_ptr())
            spans.add(span_of(value))
    spans.update(spans_holding(addresses).values())
    return bits, np.array(sorted(spans - {None}), np.int64).reshape(-1, 2)


class Config(NamedTuple):
    warps: int
    cluster_blocks: int
    shared_bytes: int
    cooperative: bool


class SimulatedDriver:
    # One for all drivers: the package keeps the function that it finds there.
    cublas = Cublas(executes=lambda: drivers.active.execute)

    def __init__(self, arch: int, sms: int, seed: int, execute: bool = True) -> None:
        self.arch, self.sms, self.rng, self.execute = arch, sms, random.Random(seed), execute
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        """Triton keeps its compiled kernels by device, so each architecture is another device."""
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        shared = SHARED_BYTES[self.arch]
        return {"max_shared_mem": shared, "multiprocessor_count": self.sms, "max_num_regs": 65536, "warpSize": 32}

    def cuOccupancyMaxActiveClusters(self, function: str, shared: int, blocks: int) -> int:
        if self.arch < 90 or blocks > 16 or shared > SHARED_BYTES[self.arch]:
            raise RuntimeError("invalid argument")
        groups = H200_SM_GROUPS if self.sms == sum(H200_SM_GROUPS) else [self.sms]
        return sum(sms // blocks for sms in groups)

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return name, name, 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        files = triton.runtime.cache.get_cache_manager(metadata.hash)
        with open(files.get_file(f"{metadata.name[:150]}.ptx")) as file:
            ptx = file.read()
        binary = cache(lambda: assemble(parse(ptx)))
        if self.execute:
            binary()  # so that loading refuses an unknown instruction

        def run(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
            driver = drivers.active  # a compiled kernel outlives the driver that loaded it
            if enter_hook is not None:
                enter_hook(launch_metadata)
            if driver.execute:
                config = Config(*packed_metadata, metadata.launch_cooperative_grid)
                grid = (x * config.cluster_blocks, y, z)
                driver.launch(binary(), config, grid, *_parameters(source.signature.values(), arguments))
            if exit_hook is not None:
                exit_hook(launch_metadata)

        return run

    def launch(
        self, binary: Binary, config: Config, grid: tuple[int, int, int], bits: list[int], spans: np.ndarray
    ) -> None:
        if config.cooperative and prod(grid) > self.sms:
            raise KernelFault(f"a cooperative launch of {prod(grid)} blocks does not fit {self.sms} SMs")
        if max(grid[1:]) > 65535:
            raise KernelFault(f"the grid {grid} is too large")
        # Triton appends two scratch pointers
        parameters = dict(zip((name for _, name in binary.program.params), [*bits, 0, 0], strict=True))
        sizes = (grid, config.warps, config.shared_bytes)
        Launch(binary, *sizes, parameters, spans, self.rng, config.cluster_blocks).run(self.sms)


def _while_simulating(real: Callable[[], Any], answer: Any) -> Callable[[], Any]:
    """A process that has a GPU may go back to its real driver, and then needs the real cuBLAS."""
    return wraps(real)(lambda: answer if isinstance(drivers.active, SimulatedDriver) else real())


@cache
def _replace_cublas() -> None:
    torch.cuda.current_blas_handle = _while_simulating(torch.cuda.current_blas_handle, HANDLE)
    module = import_module("lstm_triton.kernels.products.cublas")
    module.load_library = _while_simulating(module.load_library, SimulatedDriver.cublas)


def activate(driver: SimulatedDriver) -> None:
    drivers.set_active(driver)
    _replace_cublas()


def install(arch: int = 90, sms: int = 132, seed: int = 0, execute: bool = True) -> SimulatedDriver:
    """Make the simulator Triton's active driver, and its stand-in the package's cuBLAS.

    Without `execute`, kernels compile and load but nothing runs, which leaves the host's work to be timed.
    """
    driver = SimulatedDriver(arch, sms, seed, execute)
    activate(driver)
    return driver
