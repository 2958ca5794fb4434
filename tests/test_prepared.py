"""A prepared call never goes stale, keeps nothing alive, and takes few launches and compilations."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, assert_identical, assert_within, check, make, pack, randn, sequence, state
from torch import nn
from torch.utils._pytree import tree_map

import lstm_triton
from bench.counts import launches_of_pytorch
from lstm_triton import functional
from lstm_triton.definitions.cell import Cell, Math, Stage, Values
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64
from lstm_triton.runtime import entry, preparation
from lstm_triton.runtime.signatures import make_options

pytestmark = pytest.mark.usefixtures("kernels")


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def set_data(module, make_new):
    module.weight_hh_l1.data = make_new(module.weight_hh_l1.data)


CHANGES = {
    "edited": lambda module: module.weight_hh_l1.data.mul_(-2),
    "new data": lambda module: set_data(module, lambda old: old * -2),
    "transposed": lambda module: set_data(module, lambda old: (old * -2).t().contiguous().t()),
    "unaligned": lambda module: set_data(module, lambda old: unaligned(old * -2)),
    "replaced": lambda module: setattr(module, "bias_ih_l0", nn.Parameter(module.bias_ih_l0.data + 1)),
    "parametrized": lambda module: nn.utils.parametrize.register_parametrization(module, "weight_ih_l0", nn.Tanh()),
    "frozen": lambda module: module.weight_ih_l1.requires_grad_(False),
    "batch first": lambda module: setattr(module, "batch_first", True),
    "cast": lambda module: module.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_seen(change):
    module = make("lstm", 20, num_layers=2)
    x = sequence(module, 3, 2)
    evaluate(module, x)
    CHANGES[change](module)
    check(module, "bfloat16" if change == "cast" else "tf32", x.to(module.bias_hh_l0.dtype))


def test_changed_modes_are_seen(launches):
    module = make("lstm", 20, num_layers=2, dropout=0.5).eval()
    x = sequence(module, 3, 2)
    with torch.no_grad():
        plain = module(x)[0]
    assert not plain.requires_grad and module(x)[0].requires_grad
    assert torch.equal(module(x)[0], plain) and not torch.equal(module.train()(x)[0], plain)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert module(x)[0].dtype == torch.bfloat16
    launches.clear()
    with lstm_triton.use_backend("reference"):
        assert module(x)[0].dtype == torch.float32 and not launches


def test_each_launch_takes_the_current_stream(monkeypatch):
    import triton

    from lstm_triton.kernels.triton_internals import Kernel

    module, current, seen = make("lstm", 20), [7], []
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_stream", lambda device: current[0])
    monkeypatch.setattr(Kernel, "launch", lambda self, grid, stream, arguments: seen.append(stream))
    y = module(sequence(module, 3, 2))[0]
    current[0] = 8
    y.sum().backward()
    module(sequence(module, 3, 2))
    assert seen == [7, 7, 8, 8, 8, 8]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda module, x, h: (x, h[:, :1]), "Expected hidden"),
        (lambda module, x, h: (x, h.half()), "same dtype"),
        (lambda module, x, h: (x[..., :4], h), "Expected 5, got 4"),
        (lambda module, x, h: (x[:0], h), "larger than 0"),
        (lambda module, x, h: (x.to_sparse(), h), "dense tensor"),
        (lambda module, x, h: set_data(module, lambda old: old[:, :9]) or (x, h), "weight_hh size"),
        (lambda module, x, h: set_data(module, torch.Tensor.half) or (x, h), "same dtype"),
    ],
)
def test_bad_input_is_refused_after_a_good_call(spoil, message):
    module = make("gru", 20, num_layers=2)
    x, h = sequence(module, 3, 2), state(module, 2)
    module(x, h)
    with pytest.raises(RuntimeError, match=message):
        module(*spoil(module, x, h))


def test_weights_cast_between_the_passes_are_refused():
    module = make("lstm", 20)
    y = module(sequence(module, 3, 2))[0]
    module.half()
    with pytest.raises(RuntimeError, match="changed between"):
        y.sum().backward()


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("lazy", ["negated", "zeros"])
def test_lazy_tensors_are_read_by_value(lazy, steps):
    def disguise(tensor):
        if lazy == "negated":
            return torch._neg_view(-tensor)
        return torch._efficientzerotensor(tensor.shape, device=tensor.device) if tensor.dim() > 1 else tensor

    module = make("lstm", 20)
    given = sequence(module, steps, 2), module.all_weights, state(module, 2)
    with torch.no_grad():
        functional.lstm(*given)
        disguised = tree_map(disguise, given)
        want = functional.lstm(*tree_map(lambda each: torch.empty(each.shape, device=DEVICE).copy_(each), disguised))
        torch.testing.assert_close(functional.lstm(*disguised), want, rtol=0, atol=0)


def test_a_negated_gradient_is_read_by_value():
    module = make("lstm", 20)
    y, (h, _) = module(sequence(module, 3, 2))
    plain = [randn(module, *each.shape) for each in (y, h)]
    got, want = (
        torch.autograd.grad((y, h), module.weight_hh_l0, given, retain_graph=True)
        for given in ([torch._neg_view(-each) for each in plain], plain)
    )
    assert torch.equal(*got, *want)


def test_threads_share_prepared_calls(monkeypatch):
    monkeypatch.setattr(preparation, "MOST_KEYS", 2)
    modules = [make("gru", 20, features=features) for features in (3, 4, 5, 6)]
    inputs = [sequence(module, 2, 2) for module in modules]
    wanted = list(map(evaluate, modules, inputs))
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(evaluate, modules * 3, inputs * 3), wanted * 3, strict=True):
            assert_identical(got, want)


def test_a_call_is_prepared_once_for_any_length_and_batch(monkeypatch):
    module, work_out, prepared = make("lstm", 20, features=20), preparation._work_out, []
    module.weight_ih_l0 = module.weight_hh_l0
    monkeypatch.setattr(preparation, "_work_out", lambda *arguments: prepared.append(1) or work_out(*arguments))
    for steps, batch in [(2, 2), (5, 2), (3, 1)]:
        zeros = randn(module, 1, batch, 20)
        module(sequence(module, steps, batch), (zeros, zeros))
    assert len(prepared) == 1


def test_the_cache_is_bounded():
    for features in range(1, 600):
        lstm_triton.explain(lstm_triton.RNN(features, 1, device=DEVICE), torch.empty(2, 1, features, device=DEVICE))
    assert 0 < len(preparation._prepared) <= preparation.MOST_KEYS


@pytest.mark.parametrize("packed", [False, True])
def test_no_tensor_is_kept_alive(packed):
    module = make("lstm", 20, num_layers=2)
    x, hx = sequence(module, 3, 2), state(module, 2)
    x = pack(module, x, torch.tensor([1, 3])) if packed else x
    evaluate(module, x, hx)
    gc.collect()  # compiling leaves cycles behind, which must not hide one of ours below
    gc.disable()
    try:
        y, final = module(x, hx)
        tensors = (x.data if packed else x, y.data if packed else y, *hx, *final, *module.parameters())
        alive = list(map(weakref.ref, tensors))
        del module, x, hx, y, final, tensors
        assert not any(each() is not None for each in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("hidden, each_layer, besides", [(20, 4, 0), (136, 4, 1)])
@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "bidirectional": True, "batch_first": True}])
def test_a_layer_takes_at_most_five_launches(hidden, each_layer, besides, options, all_launches):
    module = make("lstm", hidden, **options)
    x, hx = sequence(module, 2, 3).requires_grad_(), state(module, 3)
    upstream = randn(module, *x.shape[:2], hidden * (1 + module.bidirectional))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.autograd.grad(
            module(x, hx, lengths=torch.tensor([2, 1, 2], device=DEVICE))[0], [x, *module.parameters()], upstream
        )
    assert len(all_launches) == each_layer * module.num_layers + besides and not launches_of_pytorch(profiler)


def test_training_validating_and_sampling_compile_six_kernels(monkeypatch):
    import triton

    module, compiled = make("lstm", 50, features=11, num_layers=2), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    carried = None
    for steps, batch in [(4, 4), (2, 4), (3, 5)]:
        y, final = module(sequence(module, steps, batch), carried if batch == 4 else state(module, batch))
        (y if steps > 2 else final[0]).sum().backward()
        carried = tree_map(torch.Tensor.detach, final)
    with torch.no_grad():
        module.eval()(sequence(module, 5, 7))
        carried = module(sequence(module, 3, 1))[1]
        for hx in (None, carried):
            module(sequence(module, 1, 1), hx)
    assert len(compiled) == 6


def three_state_step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    gate = math.sigmoid(pre[0])
    slow, total = 0.5 * state[1] + gate, state[2] + pre[1]
    return (math.tanh(slow + total), slow, total), (gate, pre[1])


def three_state_gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    gate, complement = math.sigmoid_pair(pre[0])
    d_sum = d_new[0] * math.tanh_slope(0.5 * state[1] + gate + state[2] + pre[1])
    d_slow, d_total = d_new[1] + d_sum, d_new[2] + d_sum
    return (d_slow * gate * complement, d_total), (), (0.0, 0.5 * d_slow, d_total)


def three_state_equations(x, state, w):
    gate, term = (x + nn.functional.linear(state[0], w.w_hh, w.b_hh)).chunk(2, -1)
    slow, total = 0.5 * state[1] + gate.sigmoid(), state[2] + term
    return ((slow + total).tanh(), slow, total), (gate.sigmoid(), term)


THREE_STATES = Cell(
    "three",
    ("a", "b"),
    ("y", "slow", "total"),
    three_state_equations,
    (Stage(three_state_step, three_state_gradient, 2),),
)


class ThreeStates(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(0.2 * torch.randn(shape) for shape in [(40, 5), (40, 20), (40,), (40,)])

    def forward(self, x, hx):
        return entry.run(make_options(THREE_STATES, 1, 4, False, False), x, hx, list(self.weights), trace=True)


def test_a_new_cell_needs_only_its_definition(launches):
    module = ThreeStates().to(DEVICE)
    x, hx = randn(module, 4, 3, 5), tuple(randn(module, 3, 1, 3, 20))
    assert_within(evaluate(module, x, hx), evaluate_in_float64(module, x, hx), TOLERANCES["tf32"])
    assert launches == ["resident_forward", "resident_backward"]
