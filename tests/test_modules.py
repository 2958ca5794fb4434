"""The modules as drop-ins: construction, state, hooks into their weights, and autograd's features."""

import copy
import inspect
import io
import pickle
import warnings

import pytest
import torch
from support import LAYERS, STOCK, assert_identical, assert_within, make, sequence, state, tolerance
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import lstm_triton
from lstm_triton import functional
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64


@pytest.mark.parametrize("kind", STOCK)
def test_same_seed_same_module(kind):
    def build(factory):
        torch.manual_seed(1)
        return factory(5, 9, 2, bidirectional=True, batch_first=True, dropout=0.1), torch.rand(1)

    (ours, after_ours), (stock, after_stock) = build(LAYERS[kind]), build(STOCK[kind])
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock) and after_ours == after_stock
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_identical(ours.state_dict(), stock.state_dict())


def test_every_argument_by_position():
    gru = lstm_triton.GRU(4, 5, 1, True, False, 0.0, False, 0, "meta", torch.half)
    rnn = lstm_triton.RNN(4, 5, 1, "relu", True, False, 0.0, False, 0, "meta", torch.half)
    assert all(p.is_meta and p.dtype == torch.half for p in (*gru.parameters(), *rnn.parameters()))


def test_own_options_show():
    assert repr(lstm_triton.GRU(2, 3, reset_after=False)) == "GRU(2, 3, reset_after=False)"
    lstm = lstm_triton.LSTM(2, 3, peephole=True, bidirectional=True)
    assert repr(lstm) == "LSTM(2, 3, bidirectional=True, peephole=True)"
    assert lstm.state_dict()["weight_ch_l0_reverse"].shape == (9,) and lstm.all_weights[0][-1] is lstm.weight_ch_l0


@pytest.mark.parametrize("kind", STOCK)
def test_the_cpu_fallback_gives_the_bits_of_torch_nn(kind, monkeypatch):
    for stock_class in (nn.LSTM, nn.GRU, nn.RNN):  # so that this cannot compare torch.nn with itself
        monkeypatch.setattr(stock_class, "forward", None)
    ours, stock = (
        LAYERS[kind](5, 9, 2, dropout=0.5, batch_first=True),
        STOCK[kind](5, 9, 2, dropout=0.5, batch_first=True),
    )
    stock.load_state_dict(ours.state_dict())
    x, results = sequence(ours, 4, 3), []
    for module in (ours, stock):
        torch.manual_seed(1)
        results.append(evaluate(module, x))
        monkeypatch.undo()
    assert_identical(*results)
    assert results[0]["result[0]"].stride() == results[1]["result[0]"].stride()


@pytest.mark.parametrize("kind, function, options", [
    ("peephole", functional.lstm, {"peephole": True}),
    ("projected", functional.lstm, {}),
    ("textbook_gru", functional.gru, {"reset_after": False}),
    ("relu", functional.rnn, {"nonlinearity": "relu"}),
])  # fmt: skip
def test_functional_forms(kind, function, options, device):
    module = make(kind, 20, device=device, num_layers=2, bidirectional=True, batch_first=True)
    x, hx = sequence(module, 3, 2), state(module, 2)
    got = function(x, module.all_weights, hx, bidirectional=True, batch_first=True, **options)
    torch.testing.assert_close(got, module(x, hx), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_functional_cells(name, device):
    cell, x = getattr(lstm_triton, f"{name}Cell")(5, 20, device=device), torch.randn(3, 5, device=device)
    torch.testing.assert_close(getattr(functional, f"{name.lower()}_cell")(x, list(cell.parameters())), cell(x))


def test_dropout(device):
    module = make("lstm", 20, device=device, num_layers=2, dropout=0.5)
    x = sequence(module, 3, 2)

    def run(seed):
        torch.manual_seed(seed)
        return module(x)[0]

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2)) and run(1).all()
    module.eval()
    assert torch.equal(run(1), run(2))


@pytest.mark.parametrize("rate", [0.2, 0.75])
@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_has_its_rate_and_scale_in_both_passes(rate, compiled, device):
    """Two layers that each pass on what they get, so that the output is the mask."""
    module = make("relu", 32, features=32, device=device, num_layers=2, dropout=rate, bias=False)
    for name, p in module.named_parameters():
        p.data.copy_(torch.eye(32) * ("ih" in name))
    run = torch.compile(functional.rnn, backend="aot_eager", fullgraph=True) if compiled else functional.rnn
    x = torch.ones(12, 16, 32, device=device, requires_grad=True)
    y = run(x, module.all_weights, nonlinearity="relu", dropout=rate, training=True)[0] if compiled else module(x)[0]
    assert (y == 0).float().mean().item() == pytest.approx(rate, abs=0.03)  # five standard deviations
    torch.testing.assert_close(y[y != 0], torch.full_like(y[y != 0], 1 / (1 - rate)), rtol=1e-3, atol=0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_gradients_of_dropout_match_those_of_its_masks_in_pytorch(kind, kernels):
    module = make(kind, 20, num_layers=3, dropout=0.4, bidirectional=True, batch_first=True)
    x = sequence(module, 4, 3).requires_grad_()
    loss, leaves = module(x)[0].square().sum(), [x, *module.parameters()]
    got, want = (
        dict(enumerate(torch.autograd.grad(loss, leaves, retain_graph=True, create_graph=again)))
        for again in (False, True)
    )
    assert_within(got, want, TOLERANCES["tf32"])


@pytest.mark.parametrize("converted", [False, True])
def test_deepcopy_after_a_parametrization_and_a_move(converted, device):
    module = parametrizations.weight_norm((nn.LSTM if converted else lstm_triton.LSTM)(5, 20), "weight_hh_l0").to(
        device
    )
    x = sequence(lstm_triton.convert(module), 3, 2)
    want = evaluate(module, x)
    assert_identical(evaluate(copy.deepcopy(module), x), want)
    assert evaluate(lstm_triton.revert(module), x)["gradient of parametrizations.weight_hh_l0.original0"].any()


def test_help_shows_the_arguments():
    for name in ("LSTM", "GRU", "RNN", "LSTMCell"):
        assert {"input_size", "hidden_size", "bias", "dtype"} < inspect.signature(
            getattr(lstm_triton, name)
        ).parameters.keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, device):
    module = make("lstm", 20, device=device, bidirectional=True)
    x, hx = sequence(module, 4, 3), state(module, 3)
    with torch.autocast(device, dtype):
        got = evaluate(module, x, hx)
    assert [each.dtype for name, each in got.items() if name.startswith("result")] == [dtype, *[torch.float32] * 2]
    assert got["gradient of weight_hh_l0"].dtype == torch.float32
    assert_within(got, evaluate_in_float64(module, x, hx), TOLERANCES[str(dtype).removeprefix("torch.")])


def test_grad_scaler_skips_an_overflow_then_steps(device):
    module = make("lstm", 20, device=device)
    optimizer, x, before = (
        torch.optim.SGD(module.parameters(), 0.1),
        sequence(module, 3, 2),
        module.weight_hh_l0.clone(),
    )
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30, backoff_factor=2.0**-24)
    for should_step in (False, True):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = module(x)[0].float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(module.weight_hh_l0, before) != should_step


def old_weight_norm(module):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(module, "weight_hh_l0")


def weight_drop(module):
    module.raw = module.weight_hh_l0
    del module.weight_hh_l0
    mask = torch.rand_like(module.raw) < 0.5
    module.register_forward_pre_hook(lambda self, _: setattr(self, "weight_hh_l0", self.raw * mask))


WEIGHT_TRICKS = {
    "weight_norm": lambda module: parametrizations.weight_norm(module, "weight_hh_l0"),
    "old weight_norm": old_weight_norm,
    "parametrize": lambda module: nn.utils.parametrize.register_parametrization(module, "weight_ih_l0", nn.Tanh()),
    "prune": lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5),
    "weight drop": weight_drop,
}


@pytest.mark.parametrize("trick", WEIGHT_TRICKS)
@pytest.mark.parametrize("converted", [False, True])
def test_computed_weights_stay_fresh(trick, converted, device):
    def build(factory):
        torch.manual_seed(1)
        module = factory(5, 20).to(device)
        WEIGHT_TRICKS[trick](module)
        return module

    ours, stock = lstm_triton.convert(build(nn.LSTM)) if converted else build(lstm_triton.LSTM), build(nn.LSTM)
    assert isinstance(ours, lstm_triton.LSTM)
    x = sequence(ours, 4, 3)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            ours.flatten_parameters()
            got = evaluate(ours, x)
        assert_within(got, evaluate(stock, x), tolerance(ours, x))
        for p in (*ours.parameters(), *stock.parameters()):
            p.data[...] = p.data * 1.5


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["lstm", "peephole", "textbook_gru"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), through_torch_save]
)
def test_copies(kind, clone, device):
    module = make(kind, 20, device=device)
    x = sequence(module, 3, 2)
    want = evaluate(module, x)
    assert_identical(evaluate(clone(module), x), want)


@pytest.mark.parametrize("kind", ["lstm", "peephole"])
def test_meta_initialisation(kind, device):
    with torch.device("meta"):
        module = LAYERS[kind](5, 20)
    with lstm_triton.use_backend("auto"):
        assert module(torch.empty(3, 2, 5, device="meta"))[0].shape == (3, 2, 20)
    source = make(kind, 20, device=device)
    x = sequence(source, 3, 2)
    assigned = copy.deepcopy(module)
    assigned.load_state_dict(source.state_dict(), assign=True)
    module.to_empty(device=device).load_state_dict(source.state_dict())
    assert torch.equal(module(x)[0], source(x)[0]) and torch.equal(assigned(x)[0], source(x)[0])


def save_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.mm.out])


def offloaded(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t):
        return function(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function, x: checkpoint(function, x, use_reentrant=True),
        lambda function, x: checkpoint(function, x, use_reentrant=False),
        lambda function, x: checkpoint(function, x, use_reentrant=False, context_fn=save_matmuls),
        offloaded,
    ],
    ids=["reentrant", "non-reentrant", "selective", "hooks"],
)
def test_checkpointing_and_saved_tensor_hooks(wrap, device):
    module = make("lstm", 20, device=device, num_layers=2)
    x = sequence(module, 3, 2).requires_grad_()
    want = torch.autograd.grad(module(x)[0].square().sum(), [x, *module.parameters()])
    wrap(lambda x: module(x)[0], x).square().sum().backward()
    torch.testing.assert_close([x.grad, *[p.grad for p in module.parameters()]], list(want))


def test_retain_graph_and_separate_bias_gradients(device):
    module = make("lstm", 20, device=device)
    loss = module(sequence(module, 3, 2))[0].sum()
    loss.backward(retain_graph=True)
    once = [p.grad.clone() for p in module.parameters()]
    loss.backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], [2 * each for each in once])
    module.bias_ih_l0.grad.zero_()
    assert module.bias_hh_l0.grad.any()


def test_a_tensor_subclass_as_input(device):
    class Tagged(torch.Tensor):
        pass

    module = make("lstm", 20, device=device)
    x = sequence(module, 3, 2)
    assert type(module(x.as_subclass(Tagged))[0]) is Tagged
    assert_identical(evaluate(module, x.as_subclass(Tagged)), evaluate(module, x))


def test_inference_mode(device):
    module = make("lstm", 20, device=device)
    x = sequence(module, 3, 2)
    with torch.inference_mode():
        y = module(x.clone())[0]
    torch.testing.assert_close(y, module(x)[0])


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_returned_states_belong_to_the_caller(kind, batch, device):
    module = make(kind, 20, device=device)
    x = torch.randn(3, *batch, 5).to(device)
    want = torch.autograd.grad(module(x)[0].sum(), module.weight_hh_l0)
    y, final = module(x)
    before = y.detach().clone()
    for each in final if kind == "lstm" else [final]:
        each[0] *= 0
        each.detach_()
    assert torch.equal(y, before)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), module.weight_hh_l0), want)


@pytest.mark.parametrize("order, hidden_first, bias", [("figo", True, True), (["o", "g", "i", "f"], False, False)])
@pytest.mark.parametrize("target", [lstm_triton.LSTM, lstm_triton.LSTMCell])
def test_loading_a_hand_written_cell(order, hidden_first, bias, target):
    linear, x, h, c = nn.Linear(5 + 9, 4 * 9, bias), torch.randn(3, 5), torch.randn(3, 9), torch.randn(3, 9)
    gate = dict(zip(order, linear(torch.cat([h, x] if hidden_first else [x, h], 1)).chunk(4, 1), strict=True))
    want = gate["f"].sigmoid() * c + gate["i"].sigmoid() * gate["g"].tanh()
    module = lstm_triton.load_fused_linear(target(5, 9), linear, order, hidden_first=hidden_first)
    got = (
        module(x, (h, c)) if target is lstm_triton.LSTMCell else [s[0] for s in module(x[None], (h[None], c[None]))[1]]
    )
    torch.testing.assert_close(tuple(got), (gate["o"].sigmoid() * want.tanh(), want))


@pytest.mark.parametrize(
    "module, order, options, message",
    [
        (nn.LSTM(5, 9), "fig", {}, "gate_order"),
        (nn.LSTM(6, 9), "figo", {}, "whose weight is"),
        (nn.LSTM(5, 9, bias=False), "figo", {}, "bias=False"),
        (nn.LSTM(5, 9), "figo", {"layer": 1}, "no layer 1"),
    ],
)
def test_loading_refuses_what_does_not_fit(module, order, options, message):
    with pytest.raises(ValueError, match=message):
        lstm_triton.load_fused_linear(module, nn.Linear(14, 36), order, **options)
