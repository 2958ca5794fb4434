"""Names for PyTorch's profiler, which sees no operator when a call launches its kernels directly."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.profiler import record_function

from ..call import Signature
from ..torch_internals import is_profiling

Value = TypeVar("Value")


def label(signature: Signature) -> str:
    return f"lstm_triton::{signature.cell.name}{'_cell' if signature.is_cell else ''}"


def named(run: Callable[[Any], Value], signature: Signature) -> Callable[[Any], Value]:
    name = label(signature)

    def run_named(call: Any) -> Value:
        if not is_profiling():  # a range that nobody records would still cost microseconds
            return run(call)
        with record_function(name):
            return run(call)

    return run_named
