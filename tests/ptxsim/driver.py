"""A Triton driver whose device is the simulator."""

import os
import random
import struct
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from .assemble import assemble
from .parse import parse
from .scheduler import KernelFault, Launch

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 120: 101376}


def _runtime_arguments(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _runtime_arguments(kind, value)
        elif kind != "constexpr":
            yield kind, value


class SimulatedDriver:
    def __init__(self, arch: int, sms: int, seed: int) -> None:
        self.arch, self.sms, self.rng = arch, sms, random.Random(seed)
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

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return name, name, 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        cache = triton.runtime.cache.get_cache_manager(metadata.hash)
        with open(cache.get_file(f"{metadata.name[:150]}.ptx")) as file:
            binary = assemble(parse(file.read()))

        def run(x: int, y: int, z: int, *rest: Any) -> None:
            driver = triton.runtime.driver.active  # a compiled kernel outlives the driver that loaded it
            (launch_metadata, enter_hook), arguments = rest[3:5], rest[6:]
            if enter_hook is not None:
                enter_hook(launch_metadata)
            grid, spans, bits = (x, y, z), set(), []
            if metadata.launch_cooperative_grid and prod(grid) > driver.sms:
                raise KernelFault(f"a cooperative launch of {prod(grid)} blocks does not fit {driver.sms} SMs")
            if max(y, z) > 65535:
                raise KernelFault(f"the grid {grid} is too large")
            for kind, value in _runtime_arguments(source.signature.values(), arguments):
                if kind[0] == "*":
                    storage = value.untyped_storage()
                    spans.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
                    value = value.data_ptr()
                elif kind.startswith("fp"):
                    value = int.from_bytes(struct.pack("<d" if kind == "fp64" else "<f", value), "little")
                bits.append(int(value))
            # Triton appends two scratch pointers
            parameters = dict(zip((name for _, name in binary.program.params), [*bits, 0, 0], strict=True))
            ranges = np.array(sorted(spans), np.int64).reshape(-1, 2)
            Launch(binary, grid, metadata.num_warps, metadata.shared, parameters, ranges, driver.rng).run(driver.sms)

        return run


def install(arch: int = 90, sms: int = 132, seed: int = 0) -> SimulatedDriver:
    """Make the simulator Triton's active driver."""
    os.environ["DISABLE_MMA_V3"] = "1"  # tl.dot then uses mma.sync: wgmma is not simulated
    driver = SimulatedDriver(arch, sms, seed)
    triton.runtime.driver.set_active(driver)
    return driver
