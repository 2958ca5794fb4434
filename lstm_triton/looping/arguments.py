"""A call of `Recurrent`, checked and flattened."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backend.reference import within
from ..call import FULL, Sequences
from ..runtime import sequences


class _Layout(NamedTuple):
    """All that `sequences.of_padded` reads of a signature."""

    batch_first: bool
    directions: int = 1


def _flat(value: Any, name: str) -> Sequence[Tensor]:
    if isinstance(value, Tensor):
        return (value,)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        raise TypeError("Recurrent takes padded input and its lengths, not a PackedSequence")
    if not isinstance(value, tuple | list) or not value or not all([isinstance(each, Tensor) for each in value]):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, got {_describe(value)}")
    return value


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    return "Tensor" if isinstance(value, Tensor) else type(value).__name__


def _kind(value: Any) -> type:
    return Tensor if isinstance(value, Tensor) else type(value)


def shaped(kind: type, tensors: Sequence[Tensor]) -> Any:
    """As a `Tensor`, a tuple, a list or a named tuple."""
    if kind is Tensor:
        return tensors[0]
    return kind(tensors) if kind in (tuple, list) else kind(*tensors)


class Arguments(NamedTuple):
    inputs: Sequence[Tensor]  # time-major, with zeros for padding
    states: Sequence[Tensor]
    constants: Sequence[Any]
    input_kind: type
    state_kind: type
    sequences: Sequences
    reverse: bool

    def step(
        self, cell: nn.Module, inputs: Sequence[Tensor], states: Sequence[Tensor], constants: Sequence[Any]
    ) -> tuple[Any, Sequence[Tensor]]:
        """The output and the new states."""
        result = cell(shaped(self.input_kind, inputs), shaped(self.state_kind, states), *constants)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        has_output = is_pair and (self.state_kind is Tensor or not isinstance(result[1], Tensor))
        new = _flat(result[1] if has_output else result, "the cell's new state")
        if len(new) != len(states):
            wanted = _describe(shaped(self.state_kind, states))
            raise TypeError(f"the cell must return {wanted} or (output, {wanted}), got {_describe(result)}")
        return result[0] if has_output else new[0], new


def _without_padding(x: Tensor, active: Tensor) -> Tensor:
    """It may hold NaN, which would reach a weight's gradient."""
    return x.masked_fill(~active.view(*active.shape[:2], *[1] * (x.dim() - 2)), 0)


def check_arguments(
    x: Any,
    state: Any,
    constants: Sequence[Any],
    lengths: Any,
    reset: Any,
    batch_first: bool,
    reverse: bool,
    tracer: str,
) -> Arguments:
    inputs, states, found = _flat(x, "x"), _flat(state, "state"), FULL
    lead = inputs[0].shape[:2]
    if len(lead) < 2 or any([each.shape[:2] != lead for each in inputs]):
        axes = "[batch, steps, ...]" if batch_first else "[steps, batch, ...]"
        raise ValueError(f"every tensor of x must be {axes}, got {[list(each.shape) for each in inputs]}")
    steps, batch = lead[::-1] if batch_first else lead
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    for index, each in enumerate(states):
        if each.dim() < 2 or each.shape[0] != batch:
            raise RuntimeError(f"state[{index}] must be [batch, hidden] for a batch of {batch}, got {list(each.shape)}")
    if lengths is not None or reset is not None:
        if reset is not None and reverse:
            raise ValueError("reset cannot be used with reverse=True: an episode's start has no meaning in reverse")
        layout: Any = _Layout(batch_first)
        rows = inputs[0] if inputs[0].dim() == 3 else inputs[0].new_empty(1).expand(*lead, 1)
        found = sequences.of_padded(layout, rows, steps, batch, lengths, reset, tracer)
        found = Sequences._make([each if each is None else each.contiguous() for each in found])
    if batch_first:
        inputs = [each.transpose(0, 1) for each in inputs]
    if lengths is not None:
        active = within(found.lengths, steps)
        inputs = [_without_padding(each, active) for each in inputs]
    return Arguments(inputs, states, constants, _kind(x), _kind(state), found, reverse)
