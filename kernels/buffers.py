"""The tensors that a stack fills. Their shapes follow from the signature, never from the plan. Needs no Triton.

Each buffer with rows is time-major and contiguous: [rows, directions, columns, width].
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Signature


class Input(NamedTuple):
    """[steps, batch, features], with any strides between its rows, as a kernel gets it."""

    at: Any
    step_stride: Any
    sample_stride: Any


class Outputs(NamedTuple):
    y: Any
    gates: Any  # these two only for a trace
    other_states: Any


class Saved(NamedTuple):
    """What a time loop keeps for backward. Pre-activations are less their biases, so they round as TF32 does."""

    halves: Any  # float16: the pre-activations that saturate
    floats: Any  # float32: the other pre-activations, then the states after the first, before each stage
    operand: Any  # the first state before each stage, where the output cannot stand in for it
    unprojected: Any  # the first state before W_hr


class Between(NamedTuple):
    """What backward needs from between two layers."""

    y: Any  # of the lower layer
    x: Any  # of the upper layer, if dropout has changed it
    mask: Any  # which values dropout kept


def between_layers(kept: Sequence[Tensor | None]) -> list[Between]:
    """A forward pass keeps one tensor with every layer's `Saved`, and then each `Between`, end to end."""
    return [Between(*kept[start : start + 3]) for start in range(1, len(kept), 3)]


class RowBuffer(NamedTuple):
    size: int  # of a row, with both directions
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return self.size * self.dtype.itemsize


def half_slots(signature: Signature) -> tuple[int, ...]:
    return () if signature.exact else signature.cell.saturating_slots


def float_columns(signature: Signature) -> int:
    cell = signature.cell
    return cell.slots - len(half_slots(signature)) + len(cell.stages) * (cell.carried - 1)


def output_is_operand(signature: Signature) -> bool:
    """Whether backward can take a step's operand from the output of the step before, and the first from the state."""
    s = signature
    starts_midway = s.ragged and s.stateful and s.directions == 2
    return not (s.packed or s.reset or starts_midway or s.projected or s.cell.gradient_reads_output)


def reads_output(signature: Signature) -> bool:
    return not signature.one_step and output_is_operand(signature)


def _row_buffer(signature: Signature, columns: int, width: int, dtype: torch.dtype) -> RowBuffer | None:
    return RowBuffer(signature.directions * columns * width, dtype) if columns else None


def output_buffers(signature: Signature) -> Outputs:
    s = signature
    return Outputs(
        y=_row_buffer(s, not s.is_cell, s.width, s.dtype),
        gates=_row_buffer(s, s.trace * s.cell.gates, s.hidden, s.dtype),
        other_states=_row_buffer(s, s.trace * (s.cell.states - 1), s.hidden, s.dtype),
    )


def saved_buffers(signature: Signature) -> Saved:
    s = signature
    if not s.differentiable:
        return Saved(None, None, None, None)
    return Saved(
        halves=_row_buffer(s, len(half_slots(s)), s.hidden, torch.float16),
        floats=_row_buffer(s, float_columns(s), s.hidden, torch.float32),
        operand=_row_buffer(s, 0 if output_is_operand(s) else len(s.cell.stages), s.width, s.dtype),
        unprojected=_row_buffer(s, s.projected, s.hidden, s.dtype),
    )


def saved_row_bytes(signature: Signature) -> int:
    return signature.layers * sum(each.row_bytes for each in saved_buffers(signature) if each)


def saved_offsets(signature: Signature) -> list[Saved]:
    """Where each layer's buffers start in the one allocation, in bytes for each row of the call.

    The best aligned come first, so each is as aligned as its own rows are, with no gap that would stay unwritten.
    """
    buffers, taken = saved_buffers(signature), 0
    offsets = [dict.fromkeys(Saved._fields, 0) for _ in range(signature.layers)]
    sizes = {name: each.row_bytes for name, each in buffers._asdict().items() if each}
    for name in sorted(sizes, key=lambda name: -gcd(sizes[name], 128)):
        for layer in offsets:
            layer[name], taken = taken, taken + sizes[name]
    return [Saved(**layer) for layer in offsets]


def empty_like_rows(x: Tensor, size: int, dtype: torch.dtype, batch_first: bool) -> Tensor:
    """With the rows of x, but time-major in memory either way, as `torch.nn`'s results are."""
    shape = x.shape
    if len(shape) == 2:
        return x.new_empty(shape[0], size, dtype=dtype)
    if batch_first:
        return x.new_empty_strided((shape[0], shape[1], size), (size, shape[0] * size, 1), dtype=dtype)
    return x.new_empty(shape[0], shape[1], size, dtype=dtype)
