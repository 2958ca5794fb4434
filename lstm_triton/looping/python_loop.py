"""The loop that defines what `Recurrent` computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..backend.reference import within
from ..call import Sequences

Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Any, Sequence[Tensor]]]


def _where(condition: Tensor, chosen: Tensor, otherwise: Tensor | None = None) -> Tensor:
    """`condition` has the leading axes. `otherwise` defaults to zeros."""
    condition = condition.reshape(*condition.shape, *[1] * (chosen.dim() - condition.dim()))
    return chosen.masked_fill(~condition, 0) if otherwise is None else torch.where(condition, chosen, otherwise)


def run_loop(
    step: Step, inputs: Sequence[Tensor], states: Sequence[Tensor], sequences: Sequences, reverse: bool
) -> tuple[Any, Sequence[Tensor]]:
    """`step(inputs, states)` returns the output and the new states. Everything is time-major."""
    steps, by_step = inputs[0].shape[0], list(zip(*[each.unbind() for each in inputs], strict=True))
    active = None if sequences.lengths is None else within(sequences.lengths, steps)[..., 0]
    reset = sequences.reset if active is None or sequences.reset is None else sequences.reset & active
    outputs: list[Any] = [None] * steps
    for time in reversed(range(steps)) if reverse else range(steps):
        if reset is not None:
            states = [_where(~reset[time], each) for each in states]
        outputs[time], new = step(by_step[time], states)
        states = new if active is None else [_where(active[time], *pair) for pair in zip(new, states, strict=True)]

    def stacked(*values: Any) -> Any:
        if not isinstance(values[0], Tensor):
            return None if all([each is None for each in values]) else list(values)
        return torch.stack(values) if active is None else _where(active, torch.stack(values))

    return tree_map(stacked, *outputs), states
