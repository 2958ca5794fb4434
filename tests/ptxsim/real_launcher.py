"""Triton's own CUDA launcher, over a stub libcuda that hands each launch to the simulator.

A process cannot unload the stub, so this needs one of its own, on a machine without a GPU.
"""

import ctypes
import subprocess
import threading
import traceback
from ctypes import POINTER, c_int, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.nvidia import driver as nvidia

from .assemble import Binary, assemble
from .driver import SHARED_BYTES, Config, SimulatedDriver, activate
from .isa import TYPES, WIDTH
from .parse import parse
from .pointers import spans_holding

STREAM = 0x57EA_0000_0000
SUCCESS, LAUNCH_FAILED, COOPERATIVE_LAUNCH_TOO_LARGE = 0, 719, 720
_Handler = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, *[c_uint] * 6, c_int, POINTER(c_void_p))


class Launched(NamedTuple):
    thread: str
    stream: int
    cooperative: bool
    cluster: int


def _load_stub(folder: Path) -> ctypes.CDLL:
    torch.cuda.is_available()  # PyTorch looks for a driver once, and must not find this one
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    return ctypes.CDLL(str(library))


class RealLauncherDriver(SimulatedDriver):
    def __init__(self, folder: Path) -> None:
        super().__init__(arch=90, sms=132, seed=0)
        self.cooperative_blocks = self.sms  # lower it for a partition with fewer SMs than the device reports
        self.launched: list[Launched] = []
        self._binaries: dict[int, Binary] = {}
        self._handler = _Handler(self._handle)
        _load_stub(folder).configure(self._handler, self.sms, SHARED_BYTES[self.arch])
        self.utils, self.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
        triton.knobs.runtime.kernel_load_end_hook.add(self._assemble)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return STREAM

    def _assemble(self, module: int, function: int, name: str, files: dict[str, str], digest: str) -> None:
        (ptx,) = (path for path in files.values() if path.endswith(".ptx"))
        self._binaries[function] = assemble(parse(Path(ptx).read_text()))

    def _handle(self, function, stream, x, y, z, threads, shared, cluster, cooperative, parameters) -> int:
        if cooperative and x * y * z > self.cooperative_blocks:
            return COOPERATIVE_LAUNCH_TOO_LARGE
        self.launched.append(Launched(threading.current_thread().name, stream, bool(cooperative), cluster))
        try:
            binary = self._binaries[function]
            sizes = [(TYPES[kind] & WIDTH) // 8 for kind, _ in binary.program.params[:-2]]  # less the scratch pointers
            raw = [ctypes.string_at(parameters[k], size) for k, size in enumerate(sizes)]
            bits = [int.from_bytes(each, "little", signed=True) for each in raw]
            spans = spans_holding(value for value, size in zip(bits, sizes, strict=True) if size == 8)
            config = Config(threads // 32, cluster, shared, cooperative)
            self.launch(binary, config, (x, y, z), bits, np.array([*spans.values()], np.int64).reshape(-1, 2))
        except Exception:  # it cannot cross the launcher's C code
            traceback.print_exc()
            return LAUNCH_FAILED
        return SUCCESS


def install(folder: Path) -> RealLauncherDriver:
    """Build the stub in `folder`, and make this Triton's active driver."""
    driver = RealLauncherDriver(folder)
    activate(driver)
    return driver
