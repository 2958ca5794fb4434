"""Recurrent dropout: drawing the masks, which pass through a call as states. See `definitions/masked.py`."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..call import Signature
from ..definitions import MASKED
from .signatures import Options


def checked_rate(rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"recurrent_dropout must be a probability, from 0 to 1, got {rate!r}")
    return float(rate)


def add_to(
    options: Options,
    x: Tensor,
    packing: PackedSequence | None,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    rate: float,
) -> tuple[Options, list[Tensor]]:
    """The mask is `dropout` of float32 ones in the shape of h0, or of c0 with a projection."""
    cell, is_autocast = options.cell, not x.is_meta and torch.is_autocast_enabled(x.device.type)
    if not states:
        batch = options.sizes(x.shape)[1] if packing is None else int(packing.batch_sizes[0])
        lead, widths = (len(weights) // options.weight_count, batch), weights[1].shape
        zeros = x.new_zeros(*lead, widths[0] // cell.gates)
        states = [x.new_zeros(*lead, widths[1]) if options.projected else zeros, zeros][: cell.states]
    h, like = states[0], states[-1 if options.projected else 0]
    mask = torch.nn.functional.dropout(like.new_ones(like.shape, dtype=torch.float32), rate)
    mask = mask if is_autocast and like.itemsize == 2 else mask.to(like.dtype)
    masked = [h, *states[1:], mask, mask] if options.projected else [h * mask, *states[1:], h, mask]
    return options._replace(cell=MASKED[cell.name]), masked


def remove_from(signature: Signature, states: Sequence[Tensor]) -> list[Tensor]:
    return [states[0 if signature.projected else -2], *states[1:-2]]
