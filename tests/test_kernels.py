"""Both kernel families, in every plan, against float64."""

import random

import pytest
import torch
from support import (
    DEVICE,
    DTYPES,
    LAYERS,
    allocated_bytes,
    assert_identical,
    assert_within,
    check,
    make,
    matmul_tf32,
    pack,
    randn,
    sequence,
    sized,
    state,
)

import lstm_triton
from bench.variants import forced
from lstm_triton.explanation import prepare_call
from lstm_triton.kernels.candidates import candidate_plans
from lstm_triton.kernels.device import limits_of
from lstm_triton.kernels.plan import step_products
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, rnn_tf32

pytestmark = pytest.mark.usefixtures("kernels")
STEPS = sized(5, 40)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("kind", LAYERS)
def test_every_cell_in_every_precision(kind, precision):
    # One rounding that flips ReLU's sign changes a gradient by its whole size, so ReLU stays small everywhere.
    steps, batch = (3, 2) if kind == "relu" else (STEPS, sized(3, 37))
    module = make(kind, 20, precision, bidirectional=True)
    check(module, precision, sequence(module, steps, batch), state(module, batch))


def test_against_torch_nn_itself():
    module = make("lstm", 20, num_layers=2, bidirectional=True, batch_first=True)
    stock = torch.nn.LSTM(5, 20, num_layers=2, bidirectional=True, batch_first=True).to(DEVICE)
    stock.load_state_dict(module.state_dict())
    x, hx = sequence(module, STEPS, 3), state(module, 3)
    assert_within(evaluate(module, x, hx), evaluate_in_float64(stock, x, hx), TOLERANCES["tf32"])


@pytest.mark.parametrize(
    "kind, precision, hidden, batch, sms, expected",
    [
        ("lstm", "tf32", 1, 3, 132, (1, 32, 2)),
        ("lstm", "tf32", 40, 13, 4, (1, 64, 4)),
        ("lstm", "tf32", 40, 21, 2, (1, 64, 8)),
        ("gru", "tf32", 30, 41, 2, (1, 32, 8)),
        ("lstm", "tf32", 128, 3, 132, (1, 128, 2)),
        ("lstm", "bfloat16", 128, 7, 4, (1, 128, 4)),
        ("lstm", "tf32", 101, 21, 2, (1, 128, 8)),
        ("gru", "float16", 65, 7, 4, (1, 128, 4)),
        ("peephole", "tf32", 17, 9, 1, (1, 32, 4)),
        ("lstm", "tf32", 70, 9, 1, (1, 128, 8)),
    ],
)
def test_plans_in_one_block(kind, precision, hidden, batch, sms, expected, few_sms, launches):
    few_sms(sms)
    module = make(kind, hidden, precision, bidirectional=True)
    x = sequence(module, sized(4, 40), batch)
    tiling = lstm_triton.explain(module, x).plan.tiling
    assert (tiling.blocks, tiling.units, tiling.samples) == expected
    check(module, precision, x, state(module, batch))
    assert launches == ["resident_forward", "resident_backward"]


@pytest.mark.parametrize(
    "kind, precision, hidden, batch, sms, units, tiles, in_cluster",
    [
        ("lstm", "tf32", 129, 9, 132, 16, 1, False),
        ("gru", "tf32", 129, 9, 20, 32, 1, False),
        ("lstm", "tf32", 250, 37, 8, 64, 2, False),
        ("lstm", "bfloat16", 513, 33, 33, 16, 2, False),
        ("lstm", "tf32", 650, 9, 21, 32, 2, False),  # with weights in shared memory
        ("peephole", "tf32", 130, 9, 10, 32, 2, False),
        ("lstm", "tf32", 129, 9, 132, 32, 1, True),
        ("lstm", "float16", 192, 37, 12, 64, 2, True),
        ("gru", "tf32", 330, 19, 12, 64, 1, True),
        ("tanh", "bfloat16", 500, 3, 16, 32, 1, True),  # the second direction waits for room
        ("lstm", "tf32", 320, 5, 10, 64, 1, True),  # with weights in shared memory
    ],
)
def test_plans_in_several_blocks(kind, precision, hidden, batch, sms, units, tiles, in_cluster, shared_plan, launches):
    shared_plan(sms, units, tiles, in_cluster)
    module = make(kind, hidden, precision, bidirectional=hidden < 512)
    check(module, precision, sequence(module, sized(4, 40), batch), state(module, batch))
    assert launches == ["resident_forward", "resident_backward"]


@pytest.mark.parametrize("form", ["lengths", "packed", "reset"])
@pytest.mark.parametrize("kind, precision, batch, samples", [("gru", "float16", 7, 4), ("lstm", "tf32", 19, 8)])
def test_sequences_with_more_samples_in_a_block(kind, precision, batch, samples, form, few_sms):
    few_sms(1 if form == "reset" else 2)
    module = make(kind, 40, precision, bidirectional=form != "reset")
    x, lengths, extras = sequence(module, 6, batch), torch.arange(batch) % 6 + 1, {"trace": True}
    assert lstm_triton.explain(module, x).plan.tiling.samples == samples
    if form == "lengths":
        extras["lengths"] = lengths * (torch.arange(batch) >= samples)  # one block has nothing to do
    elif form == "reset":
        extras["reset"] = torch.rand(6, batch) < 0.3
    check(module, precision, pack(module, x, lengths) if form == "packed" else x, state(module, batch), **extras)


def test_the_widest_resident_layer(launches):
    module = make("lstm", 1024, "float16")
    check(module, "float16", sequence(module, sized(2, 50), sized(2, 70)))
    assert launches == ["resident_forward", "resident_backward"]


def test_directions_that_do_not_fit_together_take_turns(few_sms, launches):
    few_sms(5)
    module = make("lstm", 129, bidirectional=True)
    check(module, "tf32", sequence(module, STEPS, 3), state(module, 3))
    assert launches == ["resident_forward", "resident_backward"]


@pytest.mark.parametrize("precision, hidden, batch", [("tf32", 200, 3), ("float16", 136, 70), ("float32", 70, 70)])
def test_streamed_where_the_device_is_too_small(precision, hidden, batch, few_sms, launches):
    few_sms(2)
    module = make("lstm", hidden, precision)
    check(module, precision, sequence(module, 3, batch), state(module, batch))
    assert launches == ["streamed_forward", "streamed_backward"]


@pytest.mark.parametrize("kind", ["lstm", "gru", "textbook_gru"])
def test_one_step(kind, launches):
    module = make(kind, 20, bidirectional=True)
    check(module, "tf32", sequence(module, 1, 3), state(module, 3))
    assert launches == ["streamed_forward" if kind == "textbook_gru" else "single_step", "streamed_backward"]


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_cell_modules(name, precision, launches):
    cell = getattr(lstm_triton, name)(70, 20, dtype=DTYPES[precision]).to(DEVICE)
    stock = getattr(torch.nn, name)(70, 20, device=DEVICE)
    stock.load_state_dict(cell.state_dict())
    for batch in [(19,), ()]:
        x, h = randn(cell, *batch, 70), randn(cell, *batch, 20)
        hx = (h, randn(cell, *batch, 20)) if name == "LSTMCell" else h
        with matmul_tf32(precision == "tf32"):  # which is the setting that cells follow
            got = evaluate(cell, x, hx)
        assert_within(got, evaluate_in_float64(stock, x, hx), TOLERANCES[precision])
    assert launches.count("single_step") == 2


def test_cell_without_state_or_bias():
    cell = lstm_triton.LSTMCell(5, 20, bias=False).to(DEVICE)
    check(cell, "float32", randn(cell, 3, 5))
    relu = lstm_triton.RNNCell(5, 20, nonlinearity="relu").to(DEVICE)
    check(relu, "float32", randn(relu, 3, 5), randn(relu, 3, 20))


@pytest.mark.parametrize("draw", range(sized(12, 32)))  # a test each, so that the workers share their compiling
def test_random_shapes_and_options(draw):
    rng = random.Random(draw)

    def pick(*choices):
        return rng.choice(choices)

    torch.manual_seed(draw)
    kind, precision = pick("lstm", "gru", "tanh", "peephole", "projected", "textbook_gru"), pick("tf32", *DTYPES)
    options = {name: pick(False, True) for name in ("bias", "batch_first", "bidirectional")}
    module = make(kind, pick(20, 33, 131), precision, pick(1, 5, 16), num_layers=pick(1, 2), **options)
    steps, batch = rng.randint(1, STEPS), rng.randint(1, sized(10, 300))
    x, extras, form = sequence(module, steps, batch), {"trace": pick(False, True)}, pick("full", "lengths", "packed")
    if form != "packed" and not module.bidirectional and pick(False, True):
        extras["reset"] = torch.rand(x.shape[:2]) < 0.3
    if form == "lengths":
        extras["lengths"] = torch.randint(0, steps + 1, (batch,))
    elif form == "packed":
        x = pack(module, x, torch.randint(1, steps + 1, (batch,)))
    check(module, precision, x, pick(None, 1) and state(module, batch), **extras)


def test_any_strides_and_alignment():
    module = make("lstm", 20, bidirectional=True)
    for p in module.parameters():
        storage = torch.empty(p.numel() + 1, device=DEVICE)[1:]
        p.data = storage.view(p.shape[::-1]).t().copy_(p) if p is module.weight_hh_l0 else storage.view_as(p).copy_(p)
    x = randn(module, 10, 3, STEPS).permute(2, 1, 0)[..., ::2]
    hx = (randn(module, 2, 1, 20).expand(2, 3, 20), randn(module, 121)[1:].view(2, 3, 20))
    check(module, "tf32", x, hx)
    module(x)[0].sum().backward()  # the upstream gradient has strides of zero
    got = module.weight_hh_l0.grad.clone()
    (want,) = torch.autograd.grad(y := module(x)[0], module.weight_hh_l0, torch.ones_like(y))
    assert torch.equal(got, want)


@pytest.mark.parametrize("kind", ["lstm", "projected", "textbook_gru"])
def test_empty_batch(kind, launches):
    module = make(kind, 20, num_layers=2, bidirectional=True)
    got = check(module, "tf32", sequence(module, 3, 0), state(module, 0))
    assert not got["gradient of weight_hh_l0"].any() and not got["gradient of bias_hh_l0"].any() and not launches


def test_more_steps_than_a_grid_dimension_holds():
    module, steps = make("tanh", 2, features=1), 65_600
    x = sequence(module, steps, 1)
    with torch.no_grad():
        y = module(x)[0]
    stock = torch.nn.RNN(1, 2).double()
    stock.load_state_dict(module.state_dict())
    with torch.no_grad():
        assert_within({"y": y[-100:].cpu()}, {"y": stock(x.double().cpu())[0][-100:]}, TOLERANCES["tf32"])


@pytest.mark.parametrize("precision, hidden", [("tf32", 20), ("tf32", 129), ("float32", 20)])
def test_results_repeat_bit_for_bit(precision, hidden):
    module = make("lstm", hidden, precision, bidirectional=True)
    x, hx = sequence(module, STEPS, 9), state(module, 9)
    with rnn_tf32(precision == "tf32"):
        first = evaluate(module, x, hx)
        assert_identical(evaluate(module, x, hx), first)
        with torch.no_grad():
            assert torch.equal(module(x, hx)[0], first["result[0]"])


@pytest.mark.parametrize(
    "kind, precision, hidden, form",
    [
        ("lstm", "tf32", 20, "full"),
        ("lstm", "tf32", 129, "lengths"),
        ("lstm", "float32", 20, "full"),
        ("gru", "float16", 20, "packed"),
        ("textbook_gru", "tf32", 20, "lengths"),
        ("projected", "tf32", 20, "lengths"),
    ],
)
def test_the_products_of_large_calls(kind, precision, hidden, form, large_products):
    module = make(kind, hidden, precision, num_layers=2, bidirectional=True, batch_first=form == "full")
    x, lengths = sequence(module, 4, 3), torch.tensor([4, 1, 2])
    if form == "lengths":
        x[torch.arange(4)[:, None] >= lengths] = torch.nan
    extras = {"lengths": lengths} if form == "lengths" else {}
    check(module, precision, pack(module, x, lengths) if form == "packed" else x, state(module, 3), **extras)


@pytest.mark.parametrize("kind, hidden, features, batch", [("lstm", 36, 132, 150), ("gru", 21, 5, 3)])
def test_grouped_products(kind, hidden, features, batch, large_products, all_launches):
    """The first has several tiles each way and shares its depth. The second has no aligned row."""
    module = make(kind, hidden, features=features, bidirectional=True)
    x = sequence(module, 4, batch)
    signature = prepare_call(module, x)[1].signature
    if not (plan := candidate_plans(signature, batch, limits_of(x.device)).get("grouped products")):
        pytest.skip("needs Hopper")
    with forced(plan):
        check(module, "tf32", x, state(module, batch))
    assert all_launches.count("grouped_products") == 2 and ("add_parts" in all_launches) == (batch > 100)


def test_streamed_tiles_of_32_samples(few_sms):
    few_sms(6)
    module = make("lstm", 70, "float32", proj_size=35, bidirectional=True)
    x = sequence(module, 3, 45)
    with rnn_tf32(False):
        assert lstm_triton.explain(module, x).plan.tiling.samples == 32
    check(module, "float32", x, state(module, 45))


@pytest.mark.parametrize(
    "kind, hidden, steps, options, forward_splits",
    [("gru", 217, 3, {"bidirectional": True}, 1), ("lstm", 163, 1, {}, 1), ("lstm", 650, 2, {"proj_size": 9}, 5)],
)
def test_streamed_blocks_share_a_deep_product(kind, hidden, steps, options, forward_splits, few_sms):
    few_sms(16)
    module = make(kind, hidden, "float32", **options)
    x, hx, lengths = sequence(module, steps, 3), state(module, 3), torch.tensor([steps, 0, 1])
    with rnn_tf32(False):
        signature, tiling = prepare_call(module, x)[1].signature, lstm_triton.explain(module, x).plan.tiling
    forward, backward = (step_products(signature, tiling, is_backward) for is_backward in (False, True))
    assert forward[-1].splits == forward_splits and backward[0].splits > 1
    check(module, "float32", x, hx, lengths=lengths)


def test_nothing_is_saved_without_gradients():
    module = make("lstm", 20)
    x = sequence(module, 30, 8)
    training = allocated_bytes(lambda: module(x))
    with torch.no_grad():
        inference = allocated_bytes(lambda: module(x))
    assert training - inference == 30 * 8 * 20 * (3 * 2 + 4 + 4)  # i, f and o in float16, g and c in float32
    assert allocated_bytes(lambda: module.requires_grad_(False)(x)) == inference


def test_only_some_gradients_are_needed():
    module = make("lstm", 20).eval()
    x, (h, c) = sequence(module, STEPS, 3), state(module, 3)

    def gradient(c):
        return {"c0": torch.autograd.grad(module(x.to(c), (h.to(c), c.requires_grad_()))[1][1].sum(), c)[0]}

    module.requires_grad_(False)
    got = gradient(c)
    module.double()
    with lstm_triton.use_backend("reference"):
        assert_within(got, gradient(c.detach().double()), TOLERANCES["tf32"])
