"""The matrix products outside the time loop: our own kernels for small calls, and cuBLAS for large ones."""
