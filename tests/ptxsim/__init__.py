"""Run compiled Triton and Gluon kernels on CPU tensors by executing their PTX.

    driver = ptxsim.install(arch=90, sms=132)
    kernel[grid](cpu_tensor, ...)  # the real JIT, compiler and ptxas; only the GPU is simulated

It shows what a kernel computes, never how fast. docs/testing.md says what it catches and misses.
"""

from .driver import SimulatedDriver, install
from .scheduler import KernelFault

__all__ = ["KernelFault", "SimulatedDriver", "install"]
