"""Errors of the parts of a tensor. One wrong unit among 513 moves the whole tensor's norm by only 4%."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# How far a part may exceed the whole tensor's limit. The fewer numbers it has, the more its error scatters, and the
# worst of thousands of slices lies some five standard deviations out. A wrong part errs by about 1, far beyond these.
GATE_SLACK, SLICE_SLACK, TINY_SLICE_SLACK = 2, 4, 8
# A gate that is faint beside the others is often saturated. Its derivative is then exponential in a pre-activation
# near 10, whose rounding it magnifies as many times.
FAINT, FAINT_SLACK = 0.01, 4
FEW = 16  # fewer numbers than this can all be small by chance, so their own norm is no yardstick
_BY_GATE = re.compile(r"(.*)(?:weight|bias)_(ih|hh|ch)(\w*)")


class PartError(NamedTuple):
    where: str
    error: float
    slack: int


def _gate_count(name: str, tensors: Mapping[str, Tensor]) -> int:
    """How many gates are stacked along this tensor's rows, going by `torch.nn`'s names and shapes. 1 if none are."""
    if not (match := _BY_GATE.fullmatch(str(name))):
        return 1
    prefix, _, layer = match.groups()
    recurrent = tensors.get(f"{prefix}weight_hr{layer}", tensors.get(f"{prefix}weight_hh{layer}"))
    if recurrent is None or recurrent.dim() != 2:
        return 1
    gates, rest = divmod(len(tensors[name]), recurrent.shape[1])
    return 1 if rest else gates


def _ratio(squared_error: Tensor, squared_size: Tensor) -> Tensor:
    return torch.where(squared_error == 0, 0, (squared_error / squared_size).sqrt().nan_to_num(torch.inf, torch.inf))


def _worst_slices(squared_error: Tensor, squared: Tensor, within: str = "") -> Iterator[PartError]:
    """Along each axis: a time step, a sample, a unit, a feature or a direction.

    A slice that is small through cancellation has the absolute error of its neighbours, so it is measured against
    the larger of its own norm and a typical slice's.
    """
    for axis, count in enumerate(squared.shape):
        others = [each for each in range(squared.dim()) if each != axis]
        error, size = (each.sum(others) if others else each for each in (squared_error, squared))
        worst, index = _ratio(error, size.maximum(size.mean())).max(0)
        slack = SLICE_SLACK if squared.numel() >= FEW * count else TINY_SLICE_SLACK
        yield PartError(f"{within}index {int(index)} of axis {axis}", float(worst), slack)


def part_errors(name: str, got: Tensor, wanted: Mapping[str, Tensor]) -> Iterator[PartError]:
    """The relative L2 error of each gate of `wanted[name]`, and of its worst slice along each axis."""
    if not got.numel():
        return
    want, kind = wanted[name].detach().double(), torch.finfo(got.dtype)
    spacing = kind.smallest_normal * kind.eps  # of subnormals: a whole gate's gradient can be that small in float16
    squared_error, squared = (got.detach().double() - want).abs_().sub_(spacing).clamp_(min=0).square_(), want.square()
    gates = _gate_count(name, wanted)
    if gates == 1 or len(want) < FEW * gates:
        yield from _worst_slices(squared_error, squared)
        return
    # One gate's gradient can be a millionth of another's, so each is measured against itself.
    for gate, (error, size) in enumerate(zip(squared_error.chunk(gates), squared.chunk(gates), strict=True)):
        whole = PartError(f"gate {gate}", float(_ratio(error.sum(), size.sum())), GATE_SLACK)
        extra = FAINT_SLACK if size.mean() < FAINT**2 * squared.mean() else 1
        for part in (whole, *_worst_slices(error, size, f"gate {gate}, ")):
            yield part._replace(slack=part.slack * extra)
