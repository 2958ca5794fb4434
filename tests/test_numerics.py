"""Values that break careless kernels."""

import math

import pytest
import torch
from support import DEVICE, DTYPES, check, make, sequence, sized, state

import lstm_triton
from lstm_triton.measure.accuracy import evaluate, rnn_tf32

pytestmark = pytest.mark.usefixtures("kernels")


def one_unit(w_h, w_x):
    """From weights by gate name."""
    lstm = lstm_triton.LSTM(1, 1, bias=False, device=DEVICE)
    with torch.no_grad():
        lstm.weight_hh_l0[:, 0] = torch.tensor([w_h[gate] for gate in "ifgo"])
        lstm.weight_ih_l0[:, 0] = torch.tensor([w_x[gate] for gate in "ifgo"])
    return lstm


def first_step(lstm, h, c, steps):
    """One step is a launch of its own, and more run resident."""
    ones = torch.ones(1, 1, 1, device=DEVICE)
    trace = lstm(ones.expand(steps, 1, 1), (h * ones, c * ones), trace=True)[2]
    return {name: values.flatten()[0].item() for name, values in trace.items()}


@pytest.mark.parametrize("steps", [1, 2])
def test_worked_example_from_weights(steps):
    lstm = one_unit({"f": 0.8, "i": -0.5, "g": 0.3, "o": 0.6}, {"f": 0.2, "i": 1.0, "g": 0.9, "o": 0.4})
    got = first_step(lstm, 0.5, 0.8, steps)
    assert (got["c"], got["h"]) == pytest.approx((1.0475, 0.5217), abs=5e-4)


@pytest.mark.parametrize("steps", [1, 2])
def test_worked_example_from_gates(steps):
    lstm = one_unit(dict.fromkeys("ifgo", 0.0), {"f": math.log(3), "i": 0.0, "g": math.atanh(0.2), "o": 0.0})
    got = first_step(lstm, 0.5, 0.8, steps)
    assert [got[name] for name in "figoch"] == pytest.approx([0.75, 0.5, 0.2, 0.5, 0.7, 0.302], abs=5e-4)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_saturated_gates(kind, precision):
    module = make(kind, 20, precision, bidirectional=True)
    with torch.no_grad():
        for bias in (module.bias_ih_l0, module.bias_ih_l0_reverse):
            # float16 cannot hold the gradients of gates that saturate further
            bias.copy_(torch.randn_like(bias).sign() * (4 if precision == "float16" else 9))
    check(module, precision, sequence(module, 5, 3), state(module, 3))


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_huge_preactivations_stay_finite(kind, precision):
    module = make(kind, 20, precision, bidirectional=True)
    hx = torch.utils._pytree.tree_map(lambda each: each * 1e7, state(module, 3))
    with rnn_tf32(precision == "tf32"):
        assert all(each.isfinite().all() for each in evaluate(module, sequence(module, 4, 3) * 1e6, hx).values())


@pytest.mark.parametrize("scale", [1e-12, 1e-30, 1e12])
@pytest.mark.parametrize("precision, hidden", [("float32", 20), ("tf32", 20), ("tf32", 129)])
def test_gradients_of_any_size(precision, hidden, scale):
    module = make("lstm", hidden, precision, bidirectional=True)
    check(module, precision, sequence(module, 4, 3), state(module, 3), gradient_scale=scale)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_states_outside_float16(scale):
    module = make("relu", 20, bias=False)
    check(module, "tf32", sequence(module, 3, 2) * scale, state(module, 2) * scale)


@pytest.mark.parametrize("batch", [2, 16, 32])
def test_units_and_samples_of_very_different_sizes(batch, few_sms):
    """Each 16 units of each sample get a scale of their own, and 2^-26 is too small a ratio for float16."""
    few_sms(2)
    module = make("relu", 40, bias=False)
    with torch.no_grad():
        module.weight_hh_l0.copy_(torch.eye(40))
    units, samples = 2.0 ** (-13 * (torch.arange(40) // 16)), 1e10 ** (torch.arange(batch) % 5 - 2.0)
    h0 = ((1 + torch.rand(1, batch, 40)) * units * samples[:, None]).to(DEVICE)
    with rnn_tf32(True), torch.no_grad():
        h_n = module(torch.zeros_like(sequence(module, 3, batch)), h0)[1]
    torch.testing.assert_close(h_n, h0, rtol=2**-11, atol=0)


def test_weights_outside_float16():
    module = make("tanh", 20, bidirectional=True)
    with torch.no_grad():
        module.weight_hh_l0 *= 1e-9
        module.weight_hh_l0_reverse *= 1e-9
    check(module, "tf32", sequence(module, 2, 3), state(module, 3) * 1e9)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_long_memory(kind, precision):
    """Forget gates of 0.999, the same at every step, so that their rounding errors add up."""
    module = make(kind, 20, precision)
    with torch.no_grad():
        module.weight_hh_l0 *= 0.01
        module.weight_ih_l0[20:40] = module.weight_hh_l0[20:40] = module.bias_hh_l0[20:40] = 0
        module.bias_ih_l0[20:40] = math.log(999) + torch.linspace(0, 0.1, 20)
        if kind == "lstm":
            module.bias_ih_l0[:20] = -4  # or the cell state grows until tanh hides it
    check(module, precision, sequence(module, 900 if precision == "float32" else sized(400, 900), 2), state(module, 2))


@pytest.mark.parametrize("poison", [0x7FC00000, -1, 0x7F800000], ids=["nan", "all ones", "inf"])
@pytest.mark.parametrize(
    "kind, precision, hidden",
    [("lstm", "tf32", 20), ("lstm", "tf32", 129), ("relu", "tf32", 20), ("lstm", "float32", 20)],
)
def test_a_nan_stays_in_its_sample(kind, precision, hidden, poison):
    module = make(kind, hidden, precision, bidirectional=True)
    x, hx = sequence(module, 4, 4), state(module, 4)
    with rnn_tf32(precision == "tf32"):
        clean = evaluate(module, x, hx)
        (hx[0] if kind == "lstm" else hx).view(torch.int32)[:, 1, :2] = poison
        x.view(torch.int32)[1, 2] = poison
        dirty = evaluate(module, x, hx)
    for name in (name for name in clean if "weight" not in name and "bias" not in name):
        assert torch.equal(dirty[name][:, [0, 3]], clean[name][:, [0, 3]]), name
    assert dirty["result[0]"][-1, 1:3, :hidden].isnan().any(-1).all()
