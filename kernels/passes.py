"""The kernels as the rest of the package sees them. Importing this imports Triton."""

from .backward_pass import backward
from .forward_pass import forward
from .stack import Stack
from .triton_internals import active_driver

__all__ = ["Stack", "active_driver", "backward", "forward"]
