"""Every fused operator, and seeded random cells made of them, against the Python loop in float64."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from user_cells import BATCH, FEATURES, Cell, check, inputs, layer_of, randn

from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, relative_error, rnn_tf32


def positive(x):
    return x * x + 0.5


SMOOTH = [
    *(torch.sigmoid, torch.tanh, torch.neg, torch.erf, F.softplus, F.logsigmoid, F.silu, F.gelu, F.mish),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, 2.0),
    lambda x: 1 - x.sigmoid(),
    lambda x: (x / 2).tanh().exp(),
    lambda x: x.tanh().expm1(),
    lambda x: 1.5 ** x.tanh(),
    lambda x: positive(x).log(),
    lambda x: positive(x).log2(),
    lambda x: (x * x).log1p(),
    lambda x: positive(x).sqrt(),
    lambda x: positive(x).rsqrt(),
    lambda x: 1 / positive(x),
    lambda x: positive(x) ** -1.5,
    lambda x: x.tanh() ** 3,
    lambda x: x.tanh().square() + x.detach().tanh(),
]
KINKED = [
    *(torch.relu, torch.abs, F.leaky_relu, F.elu, F.selu, F.celu, F.relu6, F.softsign),
    *(F.hardtanh, F.hardsigmoid, F.hardswish),
    lambda x: x.clamp(-0.5, 0.8),
    lambda x: x.clamp(min=0.1) + x.clamp_max(0.3),
    lambda x: F.threshold(x, 0.2, 0.2),
    lambda x: x.masked_fill((x > 0.5) | (x <= -0.5), 0.5),
    lambda x: x * (~(x < 0) & (x != 1)).to(x.dtype),
    lambda x: x.sign() * x * 0.5,
    lambda x: F.prelu(x, x.new_full((1,), 0.3)),
]
OVER_UNITS = [
    lambda x: F.layer_norm(x, x.shape[1:], eps=0.1),
    lambda x: F.rms_norm(x, x.shape[1:], eps=0.1),
    lambda x: F.group_norm(x, 2, eps=0.1),
    lambda x: x - x.mean(-1, keepdim=True) / 2,
    lambda x: x / (1 + x.std(1, keepdim=True)),
    lambda x: x * x.sum(1).tanh()[:, None],
    lambda x: F.normalize(x) + x,
]
JOINS = [
    *(torch.add, torch.sub, torch.logaddexp),
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a / positive(b),
    lambda a, b: torch.lerp(a, b, b.sigmoid()),
    lambda a, b: torch.addcmul(a, a.tanh(), b, value=0.5),
    lambda a, b: F.glu(torch.cat([a, b], 1)),
    lambda a, b: torch.stack([a, b], 1).mean(1),
]
KINKED_JOINS = [torch.maximum, torch.minimum, lambda a, b: torch.where(a > b, a, b * 0.5)]


@pytest.mark.parametrize(
    "functions",
    [SMOOTH[:12], SMOOTH[12:], KINKED, OVER_UNITS, [lambda x, j=j: j(x, x.tanh() - 0.3) for j in JOINS + KINKED_JOINS]],
    ids=["activations", "powers", "kinks", "over units", "joins"],
)
def test_each_operator_by_itself(functions, kernels):
    """Each has a state of its own. Exact zeros show the gradient at a kink."""
    layer = layer_of(Cell(lambda m, x, state: tuple(each(h) for each, h in zip(functions, state, strict=True))))
    x, state = inputs(len(functions), steps=1)
    for each in state:
        each.mul_(2)[0, 0] = 0
    with rnn_tf32(False):
        got, want = evaluate(layer, x, state), evaluate_in_float64(layer, x, state)
    del want["gradient of argument[0]"]
    assert [name for name in want if not relative_error(got[name], want[name]) < TOLERANCES["float32"] / 10] == []


class RandomCell(nn.Module):
    """Each line applies something to earlier values. The new states join all that no line has used."""

    def __init__(self, seed, hidden, smooth):
        super().__init__()
        choose, self.modules_used, self.lines = random.Random(seed), nn.ModuleList(), []
        self.states, gates = choose.randint(1, 3), choose.randint(1, 4)
        self.first = nn.Linear(FEATURES + hidden, gates * hidden, bias=choose.random() < 0.7)
        self.vector, self.scalar = nn.Parameter(torch.rand(hidden) + 0.5), nn.Parameter(torch.tensor(0.8))
        self.masked, self.gates = choose.random() < 0.3, gates
        unary, joins = SMOOTH + OVER_UNITS + KINKED * (not smooth), JOINS + KINKED_JOINS * (not smooth)
        count = self.states + gates + 1
        for _ in range(choose.randint(3, 8)):
            kind = choose.choices(["unary", "join", "scale", "linear"], [5, 4, 2, 0.7])[0]
            if kind == "linear":
                self.modules_used.append(nn.Linear(hidden, hidden))
            what = {"unary": choose.choice(unary), "join": choose.choice(joins), "linear": len(self.modules_used) - 1}
            self.lines.append((kind, what.get(kind), choose.sample(range(count), 1 + (kind == "join"))))
            count += 1

    def forward(self, x, state, constant):
        h = state[0] * constant if self.masked else state[0]
        values, used = [*state, constant, *self.first(torch.cat([x, h], 1)).chunk(self.gates, 1)], set()
        for kind, what, operands in self.lines:
            given = [values[index] for index in operands]
            function = self.modules_used[what] if kind == "linear" else what
            values.append(given[0] * self.vector + self.scalar if kind == "scale" else function(*given))
            used.update(operands)
        left = [each for index, each in enumerate(values) if index not in used]
        return tuple((sum(left[k :: self.states]) / 2 + state[k] / 2).tanh() for k in range(self.states))


@pytest.mark.parametrize(
    "seed", [*range(4), *[pytest.param(each, marks=pytest.mark.optional) for each in range(4, 80)]]
)
def test_a_random_cell(seed, launches):
    """Rounding to TF32 would put some values on the other side of a kink, so only exact cells have any."""
    choose, precision = random.Random(-seed), "float32" if seed % 2 else "tf32"
    hidden, reverse = choose.choice([12, 20, 34, 48, 134 if seed > 5 else 26]), choose.random() < 0.3
    cell = RandomCell(seed, hidden, smooth=precision == "tf32")
    extras = {"lengths": torch.tensor([3, 0, 2])} if choose.random() < 0.5 else {}
    if not reverse and choose.random() < 0.3:
        extras["reset"] = torch.rand(3, BATCH) < 0.3
    x, state = randn(3, BATCH, FEATURES), [randn(BATCH, hidden) for _ in range(cell.states)]
    check(layer_of(cell, reverse=reverse), precision, x, state, randn(BATCH, hidden), **extras)
    assert len(launches) == 2
