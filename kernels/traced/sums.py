"""Sums over a head's units. Each part of the units gives its sum, and its spread about its own mean.

The spread of the whole follows from those with no loss of accuracy, so a variance waits for no mean. Parts are added
in a fixed order, so results repeat.
"""

import triton
import triton.language as tl


@triton.jit
def _over_units(values: tl.tensor) -> tl.tensor:
    """Of [samples, units], or of [samples, warps, 8, 2].

    A warp's units are on two axes because Triton's sum is wrong unless its axis is in neighbouring bits of the lane.
    """
    if len(values.shape) == 4:
        total = tl.sum(tl.sum(values, 3), 2)[:, :, None][:, :, :, None]
    else:
        total = tl.sum(values, 1)[:, None]
    return total


@triton.jit
def own_sums(values: tl.tuple, mask: tl.tensor, count: tl.tensor, SPREADS: tl.constexpr) -> tl.tuple:
    """Every value's sum, then the first ones' spreads, over the `count` units in the mask. Their axes stay, as ones."""
    found = [_over_units(tl.where(mask, value, 0.0)) for value in values]
    for k in tl.static_range(SPREADS):
        distance = tl.where(mask, values[k] - found[k] * (1.0 / count), 0.0)
        found += (_over_units(distance * distance),)
    return found


@triton.jit
def whole_sums(parts: tl.tuple, counts: tl.tensor, SPREADS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """From each of `own_sums` as [samples, parts] to [samples]. A part with no units must hold zeros."""
    SUMS: tl.constexpr = len(parts) - SPREADS
    found = [tl.sum(part, 1) for part in parts[:SUMS]]
    for k in tl.static_range(SPREADS):
        distance = parts[k] * (1.0 / tl.maximum(counts, 1.0)) - (found[k] * (1.0 / FORM.hidden))[:, None]
        found += (tl.sum(parts[SUMS + k] + counts * distance * distance, 1),)
    return found


@triton.jit
def units_in(part: tl.tensor, UNITS: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(FORM.hidden - part * UNITS, 0), UNITS).to(tl.float32)
