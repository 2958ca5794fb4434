"""The layers of a stack side by side in one launch."""

import pytest
import torch
from support import DEVICE, DTYPES, assert_identical, assert_within, check, make, pack, sequence, sized, state

import lstm_triton
from lstm_triton.kernels.resident.wavefront.blanks import blank_word
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64

pytestmark = pytest.mark.usefixtures("kernels")
STEPS = sized(7, 60)
BOTH_PASSES = ["wavefront_forward", "wavefront_backward"]


@pytest.mark.parametrize(
    "kind, precision, hidden, layers, batch",
    [
        ("lstm", "tf32", 20, 2, 1),
        ("lstm", "tf32", 20, 2, 11),
        ("gru", "float16", 77, 3, 3),
        ("lstm", "tf32", 301, 2, 9),  # the backward relay loads its operands in two goes
        ("peephole", "bfloat16", 130, 4, 3),
    ],
)
def test_a_stack_takes_one_launch_a_pass(kind, precision, hidden, layers, batch, launches):
    module = make(kind, hidden, precision, num_layers=layers, batch_first=batch == 11)
    check(module, precision, sequence(module, STEPS, batch), state(module, batch))
    assert launches == BOTH_PASSES


@pytest.mark.parametrize("products", ["kernels", "large_products"])
@pytest.mark.parametrize("sms, expected", [(4, 3), (7, 2), (132, 2)])
def test_a_deep_stack_takes_as_many_layers_at_once_as_fit(sms, expected, products, few_sms, launches, request):
    request.getfixturevalue(products)
    few_sms(sms)
    module = make("gru", 21, num_layers=5)
    check(module, "tf32", sequence(module, STEPS, 1))
    assert launches == ["wavefront_forward"] * expected + ["wavefront_backward"] * expected


@pytest.mark.parametrize("kind, hidden, layers", [("gru", 21, 5), ("lstm", 129, 2)])
@pytest.mark.parametrize("pairs", [0, 1])
def test_a_long_call_runs_fewer_layers_at_once(pairs, kind, hidden, layers, launches, monkeypatch):
    pair_bytes = STEPS * 3 * hidden * 20
    monkeypatch.setattr("lstm_triton.kernels.resident.wavefront.launcher.MOST_HANDOVER_BYTES", pairs * pair_bytes)
    module = make(kind, hidden, num_layers=layers)
    check(module, "tf32", sequence(module, STEPS, 3))
    assert launches.count("wavefront_forward") == launches.count("wavefront_backward") == -(-layers // (pairs + 1))


def test_a_batch_that_leaves_no_room_goes_layer_by_layer(few_sms, launches):
    few_sms(6)
    module = make("lstm", 20, num_layers=2)
    check(module, "tf32", sequence(module, 3, 5))
    assert launches == ["resident_forward"] * 2 + ["resident_backward"] * 2


@pytest.mark.parametrize("form, hidden", [("lengths", 20), ("packed", 20), ("lengths", 129)])
def test_ragged_sequences(form, hidden, launches):
    module = make("lstm", hidden, num_layers=2)
    x, lengths = sequence(module, 6, 11), torch.tensor([6, 1, 3, 2, 5, 6, 4, 1, 2, 1, 1])
    if form == "lengths":
        lengths[-1] = 0
        x[torch.arange(6)[:, None] >= lengths] = torch.nan
    extras = {"lengths": lengths, "reset": torch.rand(6, 11) < 0.3} if form == "lengths" else {}
    check(module, "tf32", pack(module, x, lengths) if form == "packed" else x, state(module, 11), **extras)
    assert launches == BOTH_PASSES


@pytest.mark.parametrize("kind, hidden, layers", [("lstm", 20, 2), ("gru", 21, 5)])
def test_dropout_draws_and_applies_the_masks_of_separate_layers(kind, hidden, layers, few_sms, launches):
    module = make(kind, hidden, num_layers=layers, dropout=0.4)
    x, hx = sequence(module, STEPS, 3), state(module, 3)

    def seeded(run):
        torch.manual_seed(1)
        return run(module, x, hx)

    together = seeded(evaluate)
    with torch.no_grad():
        assert torch.equal(seeded(lambda module, *args: module(*args))[0], together["result[0]"])
    assert {name[:9] for name in launches} == {"wavefront"}
    few_sms(2)
    assert_within(together, {name: each.double() for name, each in seeded(evaluate).items()}, TOLERANCES["tf32"])
    assert launches[-1] == "resident_backward"


def test_only_the_gradient_of_the_input(launches):
    module = make("lstm", 20, num_layers=2).requires_grad_(False)
    check(module, "tf32", sequence(module, STEPS, 3))
    assert launches == BOTH_PASSES


def test_results_repeat_bit_for_bit():
    module = make("lstm", 20, num_layers=2)
    x = sequence(module, STEPS, 9)
    assert_identical(evaluate(module, x), evaluate(module, x))


@pytest.mark.parametrize("kind, precision, hidden, layers", [("lstm", "tf32", 20, 2), ("gru", "float16", 77, 3)])
def test_a_blank_among_the_users_values_is_a_nan_in_its_sample(kind, precision, hidden, layers):
    """Nothing may wait for it to be overwritten."""
    module = make(kind, hidden, precision, num_layers=layers)
    word = torch.tensor([blank_word(precision == "float16")], dtype=torch.int32, device=DEVICE)
    blank = word.view(DTYPES[precision])[0]

    def run(poisoned):
        torch.manual_seed(1)
        x, hx = sequence(module, 4, 4), state(module, 4)
        dy = torch.randn(4, 4, hidden).to(x)
        if poisoned:
            x[1, 0], (hx[0] if kind == "lstm" else hx)[:, 1], dy[2, 2] = blank, blank, blank
        y = module(x.requires_grad_(), hx)[0]
        return y, torch.autograd.grad(y, x, dy)[0]

    (y, dx), (clean_y, clean_dx) = run(True), run(False)
    assert torch.equal(y[:, 2:], clean_y[:, 2:]) and torch.equal(dx[:, 3], clean_dx[:, 3])
    assert y[-1, :2].isnan().all() and dx[0, :3].isnan().all()


def test_autocast_with_float32_weights(launches):
    module = make("lstm", 24, num_layers=2)
    x = sequence(module, STEPS, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = evaluate(module, x)
    assert_within(got, evaluate_in_float64(module, x), TOLERANCES["bfloat16"])
    assert launches == BOTH_PASSES


def test_explain_says_so():
    module = make("lstm", 20, num_layers=6)
    assert "3 layers run side by side" in lstm_triton.explain(module, sequence(module, 5, 3)).reason
