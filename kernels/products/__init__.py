"""The matrix products outside the time loop: fused kernels for small calls, and a list for large ones."""
