"""Cells as users write them, and how the tests of `Recurrent` run them."""

import torch
from support import DEVICE, DTYPES, assert_within
from torch import nn

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, rnn_tf32

FEATURES, HIDDEN, STEPS, BATCH = 5, 20, 4, 3


class Cell(nn.Module):
    """`step(self, x, state, *constants)` with the given members. A shape stands for a parameter."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        for name, member in members.items():
            setattr(self, name, nn.Parameter(torch.randn(member) * 0.3) if isinstance(member, tuple) else member)

    def forward(self, *arguments):
        return self.step(self, *arguments)


def simple(step, hidden=HIDDEN, gates=1, **members):
    """With `w` for the input and `u` for the state."""
    return Cell(step, w=nn.Linear(FEATURES, gates * hidden), u=nn.Linear(hidden, gates * hidden), **members)


def elman(m, x, h):
    return (m.w(x) + m.u(h)).tanh()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def inputs(states=1, hidden=HIDDEN, steps=STEPS, batch=BATCH, dtype=torch.float32):
    state = tuple(randn(batch, hidden, dtype=dtype) for _ in range(states))
    return randn(steps, batch, FEATURES, dtype=dtype), state if states > 1 else state[0]


def layer_of(cell, precision="tf32", **options):
    return lstm_triton.Recurrent(cell, **options).to(DEVICE, DTYPES[precision])


def check(layer, precision, *arguments, path=None, **keywords):
    """Every result and gradient against the Python loop in float64. Returns them."""
    with rnn_tf32(precision == "tf32"):
        got = evaluate(layer, *arguments, **keywords)
        keywords_of_call = {name: value for name, value in keywords.items() if name != "gradient_scale"}
        assert path in (None, lstm_triton.explain(layer, *arguments, **keywords_of_call).path)
    assert_within(got, evaluate_in_float64(layer, *arguments, **keywords), TOLERANCES[precision])
    return got
