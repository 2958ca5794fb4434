"""Bad input is refused here, before any launch, with the exception types of `torch.nn`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .kernels.call import Weights
from .kernels.spec import CELLS

_STATES = ("hidden[0]", "hidden[1]")
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "weight_ch")


def as_states(cell: str, hx: Any) -> tuple[Tensor, ...]:
    """h and c, h alone, or nothing."""
    if hx is None:
        return ()
    if len(CELLS[cell].state_names) == 1:
        if not isinstance(hx, Tensor):
            raise TypeError(f"hx must be a tensor, got {type(hx).__name__}")
        return (hx,)
    if len(hx) != 2:
        raise RuntimeError(f"an LSTM's hx must be a pair (h, c), got {len(hx)} elements")
    return hx[0], hx[1]


def _refuse(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"Expected {name} size {shape}, got {list(tensor.shape)}")
    if tensor.device != x.device:
        raise RuntimeError(f"input and {name} are not on the same device: {x.device} and {tensor.device}")
    raise RuntimeError(f"input and {name} do not have the same dtype: {x.dtype} and {tensor.dtype}")


def input_dtype(x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype:
        raise ValueError(
            f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}). "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
        )


def weights_and_states(
    cell_name: str,
    x: Tensor,
    weights: Sequence[Weights],
    directions: int,
    states: Sequence[Tensor],
    lead: tuple[int, ...],
) -> None:
    """The kernels trust every shape, so every weight is checked too. `lead` is a state's shape less its width."""
    cell, first = CELLS[cell_name], weights[0]
    features, hidden = first.w_ih.shape[-1], first.w_hh.shape[0] // cell.gates
    width, rows = hidden if first.w_hr is None else first.w_hr.shape[0], cell.gates * hidden
    if x.shape[-1] != features:
        raise RuntimeError(f"input.size(-1) must be equal to input_size. Expected {features}, got {x.shape[-1]}")
    if (first.b_ih is None) != (first.b_hh is None):
        raise RuntimeError("bias_ih and bias_hh must both be present, or neither")
    if hidden == 0 or features == 0:
        raise ValueError("input_size and hidden_size must be greater than zero")
    dtype, device = x.dtype, x.device
    expected: list[tuple[str, Tensor | None, tuple[int, ...]]] = [
        (name, state, (*lead, size)) for name, state, size in zip(_STATES, states, (width, hidden), strict=False)
    ]
    for index, each in enumerate(weights):
        columns = features if index < directions else directions * width
        shapes = (rows, columns), (rows, width), (rows,), (rows,), (width, hidden), (cell.peepholes * hidden,)
        expected += zip(_WEIGHTS, each, shapes, strict=True)
    for name, tensor, shape in expected:
        if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype or tensor.device != device):
            _refuse(name, tensor, shape, x)


def lengths(value: Any, batch: int, batched: bool) -> None:
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"lengths must be an integer tensor, got {getattr(value, 'dtype', type(value).__name__)}")
    if value.shape != (batch,) and (batched or value.dim() != 0):
        raise ValueError(f"lengths must have shape [{batch}], one for each sequence, got {list(value.shape)}")


def reset(value: Any, shape: Sequence[int], directions: int) -> None:
    if directions == 2:
        raise ValueError("reset cannot be used with bidirectional=True: an episode's start has no meaning in reverse")
    if not isinstance(value, Tensor) or value.dtype != torch.bool:
        raise TypeError(f"reset must be a bool tensor, got {getattr(value, 'dtype', type(value).__name__)}")
    if value.shape != shape:
        raise ValueError(f"reset must have shape {list(shape)}, the input's less its features, got {list(value.shape)}")


def packing(packed: PackedSequence) -> None:
    data, sizes, order = packed.data, packed.batch_sizes, packed.sorted_indices
    if data.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
    if sizes.dim() != 1 or not len(sizes) or sizes[-1] <= 0 or sizes.sum() != len(data) or (sizes.diff() > 0).any():
        raise RuntimeError(f"batch_sizes must be positive, never increase, and add up to the data's {len(data)} rows")
    if order is not None and len(order) != sizes[0]:
        raise RuntimeError(f"sorted_indices has {len(order)} entries for {sizes[0]} sequences")
