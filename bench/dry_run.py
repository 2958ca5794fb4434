"""Running the GPU's path on CPU tensors, with the kernels compiled for an H100 but not launched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import lstm_triton

from .rows import install_simulator


@contextmanager
def dry_run(arch: int = 90) -> Iterator[Any]:
    """Yields the driver. cuBLAS's products are left out too."""
    from triton.runtime import driver

    with mock.patch.object(driver, "_active"), lstm_triton.use_backend("triton"):
        yield install_simulator(arch=arch, execute=False)


@contextmanager
def recorded_launches() -> Iterator[list[Any]]:
    """Yields the list of the compiled kernels launched, oldest first."""
    from lstm_triton.kernels.triton_internals import Kernel

    launched: list[Any] = []
    launch = Kernel.launch

    def record(kernel: Kernel, *arguments: Any) -> None:
        launched.append(kernel.compiled)
        launch(kernel, *arguments)

    with mock.patch.object(Kernel, "launch", record):
        yield launched
