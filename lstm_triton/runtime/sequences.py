"""From packed input, `lengths` and `reset` to checked tensors on the input's device."""

from array import array
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..call import Sequences, Signature
from ..torch_internals import assert_in_graph, unwrapped
from . import checks


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def batch_sizes(packing: PackedSequence, tracer: str) -> Any:
    """A list, checked, as the kernels trust it. A trace gets the tensor, since it would fix a list's values."""
    if tracer == "jit":
        return packing.batch_sizes
    data, order = packing.data, packing.sorted_indices
    if data.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
    sizes = packing.batch_sizes.tolist() if packing.batch_sizes.dim() == 1 else []
    if not sizes or sizes[-1] <= 0 or sum(sizes) != data.shape[0] or sizes != sorted(sizes, reverse=True):
        raise RuntimeError(f"batch_sizes must be positive, never increase, and add up to the data's {len(data)} rows")
    if order is not None and order.shape != (sizes[0],):
        raise RuntimeError(f"sorted_indices has {order.numel()} entries for {sizes[0]} sequences")
    if is_capturing(data):
        raise RuntimeError("a CUDA graph would replay these batch sizes for any packed input: use lengths on the GPU")
    return sizes


def of_packed(packing: PackedSequence, sizes: Any) -> Sequences:
    """In plain Python, which at these sizes is several times faster than tensors."""
    sizes = sizes if isinstance(sizes, list) else sizes.tolist()
    steps, batch, device, order = len(sizes), sizes[0], packing.data.device, packing.sorted_indices
    steps_without = map(partial(bisect_right, sizes[::-1]), range(batch))
    table = array("q", [*map(steps.__sub__, steps_without), 0, *accumulate(sizes[:-1])])
    lengths, offsets = (
        torch.frombuffer(table, dtype=torch.int64).to(device, non_blocking=True).split_with_sizes((batch, steps))
    )
    return Sequences(lengths, offsets, None if order is None else order.to(device, torch.int64))


def _check_range(lengths: Tensor, steps: int, tracer: str) -> None:
    """Only on the CPU, where it waits for nothing."""
    if tracer in ("compile", "export"):
        assert_in_graph(((lengths >= 0) & (lengths <= steps)).all(), "lengths must lie between 0 and the input's steps")
    elif tracer in ("", "func") and type(lengths) is Tensor:
        values = numpy.ravel(unwrapped(lengths).tolist()).tolist() if tracer else lengths.tolist()
        if values and not 0 <= min(values) <= max(values) <= steps:
            raise ValueError(
                f"lengths must lie between 0 and the input's {steps} steps, got {min(values)} to {max(values)}"
            )


def _as_bools(reset: Tensor, tracer: str) -> Tensor:
    """Like the lengths' range, the values are checked only on the CPU. Elsewhere all but zero is true."""
    if reset.is_cpu and not tracer and type(reset) is Tensor:
        if len(others := reset[(reset != 0) & (reset != 1)]):
            raise ValueError(f"reset must hold only 0 and 1, got {others[0].item()}")
    return reset != 0


def _to_device(name: str, tensor: Tensor, x: Tensor, tracer: str) -> Tensor:
    if not tracer and tensor.is_cpu and is_capturing(x):
        raise RuntimeError(f"a CUDA graph cannot read {name} from the CPU at each replay: move it to the GPU")
    if tensor.device == x.device:
        return tensor
    # A copy from pinned memory would read it later, when the caller may have changed it. Compiled code cannot tell.
    pageable = x.is_cuda and not (tensor.is_cuda or tracer or tensor.is_pinned())
    return tensor.to(x.device, non_blocking=pageable)


def of_padded(
    signature: Signature, x: Tensor, steps: int, batch: int, lengths: Any, reset: Any, tracer: str
) -> Sequences:
    checking = tracer != "jit"  # a trace records every check
    if lengths is not None:
        if isinstance(lengths, list | tuple):
            checks.listed_lengths(lengths)
            lengths = torch.tensor(lengths, device="cpu", dtype=None if lengths else torch.int64)
        if checking:
            checks.lengths(lengths, batch)
        lengths = lengths if lengths.dtype is torch.int64 else lengths.long()
        if lengths.is_cpu:
            _check_range(lengths, steps, tracer)
        lengths = _to_device("lengths", lengths, x, tracer)
    if reset is not None:
        if checking:
            checks.reset(reset, x.shape[:-1], signature.directions)
        reset = reset.squeeze(2) if reset.dim() == 3 else reset
        reset = reset if reset.dtype is torch.bool else _as_bools(reset, tracer)
        reset = _to_device("reset", reset.t().contiguous() if signature.batch_first else reset, x, tracer)
    return Sequences(lengths=lengths, reset=reset)
