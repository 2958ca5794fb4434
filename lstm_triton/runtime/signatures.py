"""Working out a call's signature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend.aten import MOST_CUDNN_STEPS
from ..call import Signature
from ..definitions.cell import Cell
from ..torch_internals import is_certain


class Options(NamedTuple):
    """What a module's attributes or a function's arguments say."""

    cell: Cell
    directions: int
    weight_count: int  # of one direction of one layer
    batch_first: bool
    is_cell: bool
    projected: bool
    bias: bool

    def sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """The steps and the batch of an input that is not packed."""
        if self.is_cell:
            return 1, shape[0]
        return (shape[1], shape[0]) if self.batch_first else (shape[0], shape[1])


def make_options(cell: Cell, directions: int, weight_count: int, batch_first: bool, is_cell: bool) -> Options:
    """Biases come in pairs, so the number of weights says which there are."""
    count = weight_count - (cell.peepholes > 0)
    return Options(cell, directions, weight_count, bool(batch_first), is_cell, count % 2 == 1, count >= 4)


def describe(
    options: Options,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    backend: str,
    autocast: torch.dtype | None,
    exact: bool,
    packed: bool,
    ragged: bool,
    reset: bool,
    trace: bool,
    differentiable: bool,
    steps: Any,
) -> Signature:
    """`steps` is None if it must not be looked at. The sizes are the weights', for the checks to hold x to."""
    cell, w_ih, w_hh = options.cell, weights[0], weights[1]
    hidden = w_hh.shape[0] // cell.gates
    return Signature(
        backend=backend,
        cell=cell,
        layers=len(weights) // (options.directions * options.weight_count),
        directions=options.directions,
        features=w_ih.shape[-1],
        hidden=hidden,
        width=w_hh.shape[-1] if options.projected else hidden,
        bias=options.bias,
        projected=options.projected,
        device=x.device,
        dtype=autocast or x.dtype,
        input_dtype=x.dtype,
        weight_dtype=w_ih.dtype,
        state_dtype=torch.float32 if autocast else x.dtype,
        exact=exact,
        is_cell=options.is_cell,
        batch_first=options.batch_first and not packed,
        stateful=len(states) > 0,
        packed=packed,
        ragged=ragged,
        reset=reset,
        trace=trace,
        differentiable=differentiable,
        one_step=steps is not None and is_certain(steps == 1),
        very_long=steps is not None and is_certain(steps > MOST_CUDNN_STEPS),
    )
