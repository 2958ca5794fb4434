"""`recurrent_dropout` on the built-in layers."""

import copy
import pickle

import pytest
import torch
from support import DEVICE, LAYERS, assert_within, make, pack, sequence, state, tolerance

import lstm_triton
from lstm_triton.measure.accuracy import evaluate, evaluate_in_float64

RATE, LENGTHS = 0.4, torch.tensor([4, 1, 2])
RESET = torch.tensor([[0, 0, 1], [1, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()


def seeded(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


@pytest.mark.parametrize("kind", LAYERS)
def test_each_sequence_runs_with_some_columns_of_w_hh_dropped(kind):
    module = make(kind, 12, device="cpu", num_layers=2, bidirectional=True, recurrent_dropout=RATE).double()
    x, hx = sequence(module, 4, 3), state(module, 3)
    output, final = seeded(module, x, hx)
    masks = seeded(torch.nn.functional.dropout, torch.ones(4, 3, 12), RATE)
    for sample in range(3):
        plain = copy.deepcopy(module).eval()
        for weights, mask in zip(plain.all_weights, masks[:, sample], strict=True):
            weights[1].data *= mask[: weights[1].shape[1]]
        own = torch.utils._pytree.tree_map(lambda each: each[:, sample], ((x, hx), (output, final)))  # noqa: B023
        torch.testing.assert_close(plain(*own[0]), own[1])


@pytest.mark.parametrize(
    "kind, hidden, steps, extras, options",
    [
        ("lstm", 20, 4, {"lengths": LENGTHS, "reset": RESET, "trace": True}, {"num_layers": 2}),
        ("gru", 20, 4, {"packed": True}, {"bidirectional": True}),
        ("projected", 20, 4, {"reset": RESET}, {}),
        ("textbook_gru", 20, 4, {"lengths": LENGTHS}, {}),
        ("tanh", 20, 1, {}, {}),
        pytest.param("peephole", 136, 4, {"lengths": LENGTHS}, {"bidirectional": True}, marks=pytest.mark.optional),
        pytest.param("projected", 20, 4, {"packed": True}, {"bidirectional": True}, marks=pytest.mark.optional),
    ],
)
def test_the_kernels(kind, hidden, steps, extras, options, launches):
    module, extras = make(kind, hidden, recurrent_dropout=RATE, **options), dict(extras)
    x, hx = sequence(module, steps, 3), state(module, 3)
    x = pack(module, x, LENGTHS) if extras.pop("packed", False) else x
    got = seeded(evaluate, module, x, hx, **extras)
    assert_within(got, seeded(evaluate_in_float64, module, x, hx, **extras), tolerance(module, x, hx, **extras))
    assert len(launches) == 2 * module.num_layers


def test_masks_follow_the_seed_and_evaluation_has_none():
    module = make("lstm", 12, device="cpu", recurrent_dropout=RATE)
    x, stock = sequence(module, 4, 3), torch.nn.LSTM(5, 12)
    stock.load_state_dict(module.state_dict())
    assert torch.equal(seeded(module, x)[0], seeded(module, x)[0]) and not torch.equal(module(x)[0], module(x)[0])
    assert lstm_triton.explain(module, x).path == "reference"
    torch.testing.assert_close(module.eval()(x), stock(x))
    assert lstm_triton.explain(module, x).path == "aten"


def test_compiled_under_autocast(device):
    torch.compiler.reset()
    module = make("gru", 20, device=device, recurrent_dropout=1.0)
    x = sequence(module, 4, 3)
    with torch._dynamo.config.patch(allow_rnn=True), torch.autocast(device, torch.bfloat16):
        got = torch.compile(module, backend="aot_eager", fullgraph=True)(x)
        module.weight_hh_l0.data.zero_()
        torch.testing.assert_close(got, module(x))


def test_it_is_kept_and_never_dropped_in_silence():
    module = pickle.loads(pickle.dumps(make("tanh", 12, device=DEVICE, recurrent_dropout=RATE)))
    assert repr(module) == "RNN(5, 12, recurrent_dropout=0.4)"
    with pytest.raises(ValueError, match="no recurrent_dropout"):
        lstm_triton.revert(module)
    with pytest.raises(NotImplementedError, match="recurrent_dropout"):
        torch.jit.script(module)


@pytest.mark.parametrize("rate", [-0.1, 1.5, True, "0.5", float("nan")])
def test_a_bad_rate(rate):
    with pytest.raises(ValueError, match="recurrent_dropout must be a probability"):
        lstm_triton.GRU(5, 12, recurrent_dropout=rate)
