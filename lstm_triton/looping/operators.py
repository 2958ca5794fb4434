"""A fused cell's passes as opaque operators, for a compiler or a dispatch mode.

They name the cell by a key that lasts only as long as the process, so no exported program may hold them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Sequences
from ..kernels import device as kernel_device
from ..runtime.operators import fill_absent, restore_absent
from .fused_cell import BY_KEY

_CALL = "str key, SymInt steps, Tensor? lengths, Tensor? reset"
library = torch.library.Library("lstm_triton", "FRAGMENT")
library.define(f"traced_forward({_CALL}, Tensor[] tensors) -> Tensor[]")
library.define(
    f"traced_backward({_CALL}, Tensor[] reread, Tensor[] kept, Tensor?[] upstream, bool[] needs) -> Tensor[]"
)


def _sequences(lengths: Any, reset: Any) -> Sequences:
    lengths, reset = (each if each is None else each.contiguous() for each in (lengths, reset))
    return Sequences(lengths=lengths, reset=reset)


def _forward(key: str, steps: int, lengths: Any, reset: Any, tensors: Any) -> list[Tensor]:
    with kernel_device.on(tensors[-1].device):
        return BY_KEY[key].passes.forward(steps, tensors, _sequences(lengths, reset))


def _forward_fake(key: str, steps: int, lengths: Any, reset: Any, tensors: Any) -> list[Tensor]:
    return BY_KEY[key].passes.empty_results(tensors[-1], steps)


def _backward(key: str, steps: int, lengths: Any, reset: Any, reread: Any, kept: Any, upstream: Any, needs: Any) -> Any:
    with kernel_device.on(kept[0].device):
        found = BY_KEY[key].passes.backward(steps, reread, kept, _sequences(lengths, reset), upstream, needs)
    return fill_absent([each if each is None else each.contiguous() for each in found], kept[0])


def _backward_fake(key: str, steps: int, lengths: Any, reset: Any, reread: Any, kept: Any, _: Any, needs: Any) -> Any:
    return fill_absent(BY_KEY[key].passes.empty_gradients(kept[0], steps, reread, needs), kept[0])


for _name, _real, _fake in (
    ("traced_forward", _forward, _forward_fake),
    ("traced_backward", _backward, _backward_fake),
):
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lstm_triton::{_name}", _fake, lib=library)


class AsOperators(NamedTuple):
    """Stands in for `kernels.traced.passes.Passes`."""

    key: str

    def forward(self, steps: int, tensors: Sequence[Tensor], sequences: Sequences) -> list[Tensor]:
        return torch.ops.lstm_triton.traced_forward(self.key, steps, sequences.lengths, sequences.reset, tensors)

    def backward(self, steps: int, reread: Any, kept: Any, sequences: Sequences, upstream: Any, needs: Any) -> Any:
        call = self.key, steps, sequences.lengths, sequences.reset
        return restore_absent(torch.ops.lstm_triton.traced_backward(*call, reread, kept, upstream, needs))
