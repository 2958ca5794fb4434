"""The reference is the oracle of the kernel tests, so it is checked against torch.nn and against plain loops."""

import pytest
import torch
from support import LAYERS, STOCK, assert_within, pack, sequence, state
from torch.nn.utils.rnn import pad_packed_sequence

import lstm_triton
from lstm_triton.measure.accuracy import evaluate


@pytest.fixture(autouse=True)
def reference():
    with lstm_triton.use_backend("reference"):
        yield


def twins(kind, **options):
    ours, stock = LAYERS[kind](5, 9, **options).double(), STOCK[kind](5, 9, **options).double()
    ours.load_state_dict(stock.state_dict())
    return ours, stock


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "bidirectional": True, "batch_first": True, "bias": False}])
def test_matches_torch(kind, form, options):
    ours, stock = twins(kind, **options)
    x, hx = sequence(ours, 6, 4), state(ours, 4)
    if form == "unbatched":
        x, hx = x[0], state(ours)
    elif form == "packed":
        x = pack(ours, x, torch.tensor([3, 6, 1, 3]))
    assert_within(evaluate(ours, x, hx), evaluate(stock, x, hx), 1e-12)


@pytest.mark.parametrize("kind", STOCK)
def test_lengths_are_pack_run_pad(kind):
    ours, stock = twins(kind, num_layers=2, bidirectional=True)
    x, hx, lengths = sequence(ours, 7, 4), state(ours, 4), torch.tensor([3, 6, 1, 3])
    packed, final = stock(pack(ours, x, lengths), hx)
    torch.testing.assert_close(ours(x, hx, lengths=lengths), (pad_packed_sequence(packed, total_length=7)[0], final))


def test_reset_is_the_loop_that_zeroes_the_state():
    ours, stock = twins("lstm", num_layers=2)
    x, hx, reset = sequence(ours, 7, 4), state(ours, 4), torch.rand(7, 4) < 0.3
    carried, outputs = hx, []
    for step, done in zip(x, reset, strict=True):
        y, carried = stock(step[None], tuple(each * ~done[:, None] for each in carried))
        outputs.append(y)
    torch.testing.assert_close(ours(x, hx, reset=reset), (torch.cat(outputs), carried))


def test_peepholes_see_the_old_cell_then_the_new():
    lstm = lstm_triton.LSTM(5, 9, peephole=True).double()
    x, (h, c) = sequence(lstm, 1, 4), state(lstm, 4)
    i, f, g, o = (x @ lstm.weight_ih_l0.T + h @ lstm.weight_hh_l0.T + lstm.bias_ih_l0 + lstm.bias_hh_l0).chunk(4, -1)
    to_i, to_f, to_o = lstm.weight_ch_l0.chunk(3)
    new_c = (f + to_f * c).sigmoid() * c + (i + to_i * c).sigmoid() * g.tanh()
    torch.testing.assert_close(lstm(x, (h, c))[1], ((o + to_o * new_c).sigmoid() * new_c.tanh(), new_c))


def test_textbook_gru_resets_before_the_matmul():
    gru = lstm_triton.GRU(5, 9, reset_after=False).double()
    x, h = sequence(gru, 1, 4), state(gru, 4)
    from_x = x @ gru.weight_ih_l0.T + gru.bias_ih_l0 + gru.bias_hh_l0
    r, z, _ = (from_x + h @ gru.weight_hh_l0.T).sigmoid().chunk(3, -1)
    n = (from_x[..., 18:] + (r * h) @ gru.weight_hh_l0[18:].T).tanh()
    torch.testing.assert_close(gru(x, h)[1], (1 - z) * n + z * h)
