"""Bad input is refused here, before any launch, with the exception types of `torch.nn`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..call import Signature
from ..definitions.cell import Cell
from ..kernels.device import DTYPES

_WEIGHT_NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_hr": "weight_hr",
    "peephole": "weight_ch",
}


def as_states(cell: Cell, hx: Any) -> Sequence[Tensor]:
    """A single state is given as a tensor, and several as a tuple."""
    states = (hx,) if cell.states == 1 else tuple(hx)
    if len(states) != cell.states:
        raise RuntimeError(f"hx must be a tuple ({', '.join(cell.state_names)}), got {len(states)} elements")
    for state in states:
        if not isinstance(state, Tensor):
            raise TypeError(f"each state in hx must be a tensor, got {type(state).__name__}")
    return states


def tensors(weights: Sequence[Any]) -> None:
    for weight in weights:
        if not isinstance(weight, Tensor):
            raise TypeError(f"every weight must be a tensor, got {type(weight).__name__}")


def _check_placement(name: str, tensor: Tensor, signature: Signature) -> None:
    s = signature
    if tensor.layout != torch.strided:
        raise RuntimeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if tensor.device != s.device:
        raise RuntimeError(f"input and {name} are not on the same device: {s.device} and {tensor.device}")
    if tensor.dtype != s.input_dtype and not (s.dtype != s.state_dtype and tensor.dtype in DTYPES):  # autocast
        if name == "weight_ih" and not s.is_cell:
            raise ValueError(
                f"RNN input dtype ({s.input_dtype}) does not match weight dtype ({tensor.dtype}). "
                f"Convert input: input.to({tensor.dtype}), or convert model: model.to({s.input_dtype})"
            )
        raise RuntimeError(f"input and {name} do not have the same dtype: {s.input_dtype} and {tensor.dtype}")


def placement_and_widths(signature: Signature, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """What holds for any length and batch. The kernels trust every shape, so every weight is checked."""
    s, names = signature, signature.weight_names
    _check_placement("input", x, s)
    for index, (weight, shape) in enumerate(zip(weights, s.weight_shapes(), strict=True)):
        name = names[index % len(names)]
        if weight.shape != shape:
            raise RuntimeError(f"Expected {_WEIGHT_NAMES[name]} size {shape}, got {list(weight.shape)}")
        _check_placement(_WEIGHT_NAMES[name], weight, s)
    if x.shape[-1] != s.features and s.is_cell:
        raise RuntimeError(f"input has inconsistent input_size: got {x.shape[-1]} expected {s.features}")
    if x.shape[-1] != s.features:
        raise RuntimeError(f"input.size(-1) must be equal to input_size. Expected {s.features}, got {x.shape[-1]}")
    if s.hidden == 0 or s.features == 0 or s.width == 0:
        raise ValueError("input_size and hidden_size must be greater than zero")
    for index, state in enumerate(states):
        _check_placement(f"hidden[{index}]", state, s)


def state_shapes(signature: Signature, states: Sequence[Tensor], batch: int) -> None:
    s = signature
    for index, state in enumerate(states):
        width = s.hidden if index else s.width
        shape = (batch, width) if s.is_cell else (s.layers * s.directions, batch, width)
        if state.shape == shape:
            continue
        if not s.is_cell:
            raise RuntimeError(f"Expected hidden[{index}] size {shape}, got {list(state.shape)}")
        if state.dim() not in (1, 2):
            raise ValueError(f"Expected hx[{index}] to be 1D or 2D, got {state.dim()}D instead")
        if state.dim() == 2 and state.shape[0] != batch:
            raise RuntimeError(f"Input batch size {batch} doesn't match hidden{index} batch size {state.shape[0]}")
        if state.dim() == 2:
            raise RuntimeError(f"hidden{index} has inconsistent hidden_size: got {state.shape[1]}, expected {width}")
        raise RuntimeError(f"For batched 2-D input, hx should also be 2-D but got {state.dim()}-D tensor")


def unbatched_states(states: Sequence[Tensor], rank: int) -> None:
    """`rank` is the input's, and so a state's."""
    for state in states:
        if state.dim() != rank:
            kind = ValueError if rank == 1 and state.dim() != 2 else RuntimeError
            raise kind(f"For unbatched {rank}-D input, hx should also be {rank}-D but got {state.dim()}-D tensor")


def listed_lengths(values: Sequence[Any]) -> None:
    for kind in set(map(type, values)):
        if kind is bool or not hasattr(kind, "__index__"):
            raise TypeError(f"lengths must hold integers, got {kind.__name__}")


def lengths(value: Any, batch: int) -> None:
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"lengths must be a list or an integer tensor, got {found}")
    if value.shape != (batch,):
        raise ValueError(f"lengths must have shape [{batch}], one for each sequence, got {list(value.shape)}")


def reset(value: Any, shape: Sequence[int], directions: int) -> None:
    if directions == 2:
        raise ValueError("reset cannot be used with bidirectional=True: an episode's start has no meaning in reverse")
    if not isinstance(value, Tensor) or value.is_complex():
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"reset must be a tensor of bools, or of 0 and 1, got {found}")
    if value.shape != shape and value.shape != (*shape, 1):
        raise ValueError(
            f"reset must have shape {list(shape)}, the input's less its features, or {[*shape, 1]}, "
            f"got {list(value.shape)}"
        )
