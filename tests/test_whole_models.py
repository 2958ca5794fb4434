"""`explain` and `tune` on whole models."""

import copy
import random

import numpy
import pytest
import torch
from support import DEVICE, ON_GPU, assert_identical, check, make, pack, sequence, state
from torch import distributed, nn
from torch.nn.utils import parametrizations, parametrize

import lstm_triton
from lstm_triton import explain, tune, tuning
from lstm_triton.call import KernelError
from lstm_triton.kernels import device as kernel_device
from lstm_triton.measure import choices, timing
from lstm_triton.measure.accuracy import evaluate, rnn_tf32


class Model(nn.Module):
    """Its forward pass changes all that it can."""

    def __init__(self, home=lstm_triton):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(10, 5, max_norm=0.5), nn.BatchNorm1d(5)
        self.encoder, self.spare, self.last = home.LSTM(5, 20), home.GRU(5, 9), None
        self.register_buffer("seen", None)

    def forward(self, tokens, repeats=1):
        x = nn.functional.dropout(self.norm(self.embedding(tokens).flatten(0, 1))).unflatten(0, tokens.shape)
        self.seen = torch.tensor(random.random() + numpy.random.rand())
        for _ in range(repeats):
            self.last = self.encoder(x)[0]
        return self.last


def tokens(device=DEVICE):
    return torch.arange(6, device=device).view(3, 2)


def random_state():
    of_torch = [each.tolist() for each in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]
    return of_torch, random.getstate(), repr(numpy.random.get_state())


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-9)
    yield
    lstm_triton.untune()


@pytest.fixture
def two_plans(monkeypatch):
    """Each plan is kernels to compile. Returns the name of the one that is not the default."""
    every_plan = choices.candidate_plans

    def two(*args):
        return dict(zip(("default", "other"), every_plan(*args).values(), strict=False))

    monkeypatch.setattr(choices, "candidate_plans", two)
    return "other"


def rig(monkeypatch, **milliseconds):
    """Every step that is not named takes 10 ms."""

    def times(steps, *args, **kwargs):
        return {name: timing.Timing(*[milliseconds.get(name, 10)] * 3) for name in steps}

    monkeypatch.setattr(tuning, "time_alternately", times)


def plans_launched(run, monkeypatch):
    plans, plan_for = [], kernel_device.plan_for
    with monkeypatch.context() as patched:
        patched.setattr(kernel_device, "plan_for", lambda *args: plans.append(plan_for(*args)) or plans[-1])
        run()
    return plans


def test_explain_has_a_line_for_each_layer(kernels):
    lines = str(explain(Model().to(DEVICE), tokens(), repeats=2)).splitlines()
    assert lines[0].startswith("encoder [lstm T=3 B=2 I=5 H=20, 2 calls]: resident (float32 at TF32 accuracy): W_hh")
    assert lines[1:] == ["spare: unused: these inputs did not call it"]
    assert str(explain(nn.Linear(2, 2), torch.zeros(2))) == "no recurrent layer was found"


def test_explain_tells_what_is_reached_from_what_is_not():
    model, x = Model(nn), tokens("cpu")
    assert [each.path for each in explain(model, x)] == ["torch.nn", "unused"]
    with lstm_triton.patch():
        assert [(each.layer, each.path) for each in explain(model, x)] == [("encoder", "aten"), ("spare", "unused")]
    stock_forward = model.encoder.forward
    lstm_triton.convert(model)
    assert explain(torch.compile(model, backend="eager"), x)[0].path == "aten"
    model.encoder.forward = stock_forward
    assert explain(model, x)[0].path == explain(model.encoder, torch.zeros(3, 2, 5)).path == "torch.nn"


@pytest.mark.parametrize("inspect", [explain, tune])
def test_the_model_and_the_random_state_stay_as_they_were(inspect, device, two_plans):
    model = Model().to(device)
    model.encoder.bias_hh_l0.grad = torch.ones_like(model.encoder.bias_hh_l0)
    before, drawn = copy.deepcopy(model.state_dict()), random_state()
    inspect(model, tokens(device))
    assert_identical(model.state_dict(), before)
    assert random_state() == drawn and model.last is model.seen is None and model.training
    assert [each.grad.sum().item() for each in model.parameters() if each.grad is not None] == [80]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.codebook, self.clipped, self.replaced = (nn.Parameter(torch.ones(5)) for _ in range(3))
        self.layer, self.head, self.extras = lstm_triton.GRU(5, 9), None, nn.ParameterDict()
        self.register_buffer("ranges", torch.empty(0))

    def forward(self, x):
        self.codebook.data.mul_(0.9)
        self.clipped.data = self.clipped.data.clamp(max=0.5)
        self.replaced = nn.Parameter(self.replaced / 2)
        self.ranges.resize_(5).fill_(1)  # as the observers of quantization do
        self.register_buffer("cache", x)
        self.head, self.extras["scale"] = nn.Linear(9, 2), nn.Parameter(torch.ones(1))
        return self.head(self.layer(x)[0])


def test_weights_that_a_forward_pass_edits_replaces_or_adds_are_undone():
    model = Restless()
    before, parameters = copy.deepcopy(model.state_dict()), list(map(id, model.parameters()))
    assert explain(model, torch.randn(3, 2, 5))[0].path == "aten"
    assert list(model.state_dict()) == list(before) and list(map(id, model.parameters())) == parameters
    assert_identical(model.state_dict(), before)
    assert not model.extras.keys()


def test_explain_leaves_a_parametrized_layer_and_the_random_state_as_they_were():
    layer, x = parametrizations.spectral_norm(lstm_triton.LSTM(5, 20), "weight_hh_l0"), torch.randn(3, 2, 5)
    parametrize.register_parametrization(layer, "weight_ih_l0", nn.Dropout())
    before, drawn = copy.deepcopy(layer.state_dict()), random_state()
    assert explain(layer, x).path == "aten"
    assert_identical(layer.state_dict(), before)
    assert random_state() == drawn


@pytest.mark.filterwarnings("ignore")
def test_explain_follows_the_hooks_that_prepare_a_layers_call():
    layer = nn.utils.weight_norm(lstm_triton.LSTM(5, 20), "weight_hh_l0").double()  # its hook has yet to cast it
    assert explain(layer, torch.randn(3, 2, 5).double()).precision == "float64"


def test_a_sharded_model_keeps_the_parameters_that_an_optimizer_needs():
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model, x = nn.Sequential(lstm_triton.LSTM(5, 20)), torch.randn(3, 2, 5)
        sharded = list(fully_shard(model, mesh=distributed.init_device_mesh("cpu", (1,))).parameters())
        assert explain(model, x)[0].path == "aten"
        assert list(map(id, model.parameters())) == list(map(id, sharded))
        model(x)[0].sum().backward()
        assert all(each.grad is not None for each in sharded)
    finally:
        distributed.destroy_process_group()


def test_a_scripted_part_keeps_its_statistics():
    model = Model()
    model.norm = torch.jit.script(model.norm)
    assert explain(model, tokens("cpu"))[0].path == "aten" and not model.norm.running_mean.any()


def test_a_model_that_raises_or_is_lazy_is_left_as_it_was():
    model = Model()
    with pytest.raises(TypeError):
        explain(model, tokens("cpu"), repeats="two")
    assert model.seen is None and model.norm.num_batches_tracked == 0
    with pytest.raises(ValueError, match="lazy modules"):
        explain(nn.LazyLinear(3), torch.zeros(2))


def test_tune_times_every_plan_and_torch_nn_in_the_passes_needed(auto, two_plans, launches):
    model = Model().to(DEVICE)
    (row,) = table = tune(model, tokens(), repeats=2)
    assert set(row.milliseconds) == {"default", two_plans, "aten", "torch.nn"} and not row.rejected
    assert (row.layers, row.passes) == (("encoder",), "training") and "resident_backward" in launches
    assert row.speedup == row.milliseconds["torch.nn"] / row.milliseconds[row.kept]
    assert str(table).splitlines()[1].endswith(f"{row.speedup:.2f}x  {row.kept}")
    launches.clear()
    with torch.inference_mode():
        assert tune(model.eval(), tokens())[0].passes == "inference"
    assert set(launches) == {"resident_forward"}


def test_the_fastest_plan_is_kept_for_its_batch_until_untune(kernels, two_plans, monkeypatch):
    module = make("lstm", 20)
    x, longer, wider = (sequence(module, *sizes) for sizes in ((3, 2), (4, 2), (3, 1)))
    default, before = explain(module, x).plan, evaluate(module, x)
    rig(monkeypatch, other=9.9)
    assert tune(module, x)[0].kept == "default" and explain(module, x).plan == default
    rig(monkeypatch, other=5)
    assert tune(module, x)[0].speedup == 2
    (launched,) = plans_launched(lambda: check(module, "tf32", longer), monkeypatch)
    assert launched.tiling != default.tiling and explain(module, x).plan == launched
    assert "tune" in launched.reason and "tune" not in explain(module, wider).reason
    lstm_triton.untune()
    assert plans_launched(lambda: assert_identical(evaluate(module, x), before), monkeypatch) == [default]


def test_the_plan_for_a_folded_projection_is_kept_and_explained(kernels, two_plans, monkeypatch):
    module = make("projected", 20)
    x = sequence(module, 10, 2)
    rig(monkeypatch, other=5)
    with torch.no_grad():
        assert tune(module, x)[0].kept == two_plans
        assert plans_launched(lambda: module(x), monkeypatch) == [explain(module, x).plan]
        assert "tune" in explain(module, x).reason


def test_torch_nn_is_kept_where_it_wins_unless_the_kernels_were_asked_for(auto, two_plans, launches, monkeypatch):
    module = nn.LSTM(5, 20).to(DEVICE)
    x = sequence(module, 3, 2)
    rig(monkeypatch, aten=1)
    with lstm_triton.patch():
        assert tune(module, x)[0].kept == explain(module, x).path == "aten"
        launches.clear()
        module(x)
        assert not launches
        module(x[:, :1])
        assert launches == ["resident_forward"]
        with lstm_triton.use_backend("triton"):
            assert explain(module, x).path == "resident" and tune(module, x)[0].kept == "default"


def test_the_kernels_are_kept_where_auto_would_pass_over_them(auto, launches, monkeypatch):
    layer, x = lstm_triton.LSTM(5, 20).to(DEVICE), torch.randn(3, 2, 5).to(DEVICE)
    monkeypatch.setattr(choices, "candidate_plans", lambda *args: {"default": None})
    rig(monkeypatch, default=1)
    with torch.no_grad(), rnn_tf32(False):
        (row,) = tune(layer, x)
        launches.clear()
        layer(x)
    assert (row.default, row.kept, len(launches)) == ("aten", "default", 1)


@pytest.mark.parametrize("fault", ["wrong", "fails"])
def test_a_plan_that_is_wrong_or_fails_is_rejected_and_spoils_nothing(fault, auto, two_plans, monkeypatch):
    module = make("lstm", 20)
    x, forward = sequence(module, 3, 2), lstm_triton.backend.fused.forward

    def spoiled(call):
        result, kept = forward(call)
        if "tune" in kernel_device.plan_for(call.signature, call.batch).reason:
            if fault == "fails":
                raise KernelError("no such launch")
            result.y[-1, -1] *= 1.5
        return result, kept

    monkeypatch.setattr(lstm_triton.backend.fused, "forward", spoiled)
    rig(monkeypatch, other=1)
    (row,) = table = tune(module, x)
    assert list(row.rejected) == [two_plans] and row.kept == "default" and explain(module, x).path == "resident"
    assert f"'other' was rejected: {'result' if fault == 'wrong' else 'no such launch'}" in str(table)


@pytest.mark.parametrize("extra", ["packed", "lengths", "reset", "trace", "autocast"])
@pytest.mark.parametrize("kind", ["lstm", "projected", "peephole", "gru", "relu"])
def test_tune_repeats_every_kind_of_call(kind, extra, monkeypatch):
    module = make(kind, 9, device="cpu", num_layers=2, batch_first=True, dropout=0.5)
    x, hx, lengths = sequence(module, 4, 3), state(module, 3), torch.tensor([2, 4, 1])
    offered = {"lengths": lengths, "reset": torch.rand(3, 4) < 0.3, "trace": True}
    signatures, prepare = set(), lstm_triton.runtime.preparation.prepare

    def note(*args):
        prepared, call = prepare(*args)
        signatures.update([call.signature] if call.signature.dtype != torch.float64 else [])
        return prepared, call

    monkeypatch.setattr(lstm_triton.runtime.preparation, "prepare", note)
    with torch.autocast("cpu", enabled=extra == "autocast"):
        args = pack(module, x, lengths) if extra == "packed" else x, hx
        (row,) = tune(module, *args, **{name: offered[name] for name in offered.keys() & {extra}})
    assert len(signatures) == 1 and row.kept in row.milliseconds
    assert "tensors are on cpu" in row.notes[-1] and "beyond our limit" not in str(row.notes)
    assert ("torch.nn" in row.milliseconds | row.rejected) == (kind != "peephole")


def test_tune_says_what_it_cannot_reach():
    with pytest.warns(UserWarning, match="left out encoder.*convert"):
        assert not tune(Model(nn), tokens("cpu"))
    with pytest.warns(UserWarning, match="no call of a recurrent layer in Linear"):
        tune(nn.Linear(2, 2), torch.zeros(2))


@pytest.mark.skipif(not ON_GPU, reason="compiles every candidate")
@pytest.mark.parametrize("kind, hidden", [("relu", 64), ("projected", 64), ("lstm", 256)])
def test_every_candidate_is_right_on_a_gpu(kind, hidden):
    module = make(kind, hidden)
    x = sequence(module, 50, 32)
    (row,) = table = tune(module, x)
    print(table)
    assert not row.rejected and len(row.milliseconds) > 3
    if kind != "relu":
        check(module, "tf32", x)
