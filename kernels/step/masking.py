"""Recurrent dropout around a built-in cell's formulas. `definitions/masked.py` gives the order of the states."""

import triton
import triton.language as tl

from .tiles import Tile, select_each, zeros


@triton.jit
def _plain_state(state: tl.tuple, first: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    return (first,) + state[1 : FORM.output] + state[FORM.output + 2 :]


@triton.jit
def _masked_state(plain: tl.tuple, operand: tl.tensor, mask: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    return (operand,) + plain[1 : FORM.output] + (plain[0], mask) + plain[FORM.output :]


@triton.jit
def masked_step(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """`FORM.step`, with or without a mask. A projection applies it to its own result."""
    if FORM.output == 0:
        after, gates = FORM.step(FORM, pre, peep, state)
    else:
        mask = state[FORM.output + 1]
        plain, gates = FORM.step(FORM, pre, peep, _plain_state(state, state[FORM.output], FORM))
        after = _masked_state(plain, plain[0] if FORM.projected else plain[0] * mask, mask, FORM)
    return after, gates


@triton.jit
def masked_gradient(
    pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_after: tl.tuple, tile: Tile, FORM: tl.constexpr
) -> tl.tuple:
    if FORM.output == 0:
        d_pre, d_peep, d_before = FORM.gradient(FORM, pre, peep, state, d_after)
    else:
        d_output = d_after[FORM.output] + (d_after[0] if FORM.projected else d_after[0] * state[FORM.output + 1])
        plain, d_plain = _plain_state(state, state[FORM.output], FORM), _plain_state(d_after, d_output, FORM)
        d_pre, d_peep, d_earlier = FORM.gradient(FORM, pre, peep, plain, d_plain)
        d_earlier, nothing = select_each(tile.inside, d_earlier, d_earlier), zeros(tile, 1)[0]  # no plain numbers
        d_before = _masked_state(d_earlier, nothing, nothing, FORM)
    return d_pre, d_peep, d_before
