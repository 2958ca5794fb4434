"""A cell that cannot be fused gives the loop's answer, and a trace never goes stale in silence."""

import copy
import functools
import logging
import multiprocessing
import os
import random
import sys
import warnings
from collections import ChainMap, UserDict
from dataclasses import dataclass
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy
import pytest
import torch
from support import DEVICE, assert_identical
from torch import nn
from torch.nn.utils import parametrize
from user_cells import FEATURES, HIDDEN, Cell, elman, inputs, layer_of, randn, simple

import lstm_triton
from lstm_triton.looping import traces
from lstm_triton.measure.accuracy import evaluate

SCALE = 1.0


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def then(function, **members):
    """An Elman cell, and then `function(module, h)`."""
    return lambda: simple(lambda m, x, h: function(m, elman(m, x, h)), **copy.deepcopy(members))


def with_hook(kind):
    cell = simple(elman)
    getattr(cell.u, f"register_{kind}_hook")(lambda module, *given: tuple(2 * each for each in given[0]))
    return cell


def counting(m, h):
    m.count += 1
    return h * m.count


def overwriting(m, h):
    h = h * 1
    h[:, :3] = 0
    return h


def clipping(m, h):
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


def with_buffer():
    cell = then(lambda m, h: h * m.total.add_(1).clone())()
    cell.register_buffer("total", torch.zeros(()))
    return cell


OBSTACLES = {
    "aten.cumsum": then(lambda m, h: h.cumsum(1)),
    "aten._softmax": then(lambda m, h: h.softmax(1)),
    "aten.sort": then(lambda m, h: h.sort()[0]),
    "aten.cat.default moves": then(lambda m, h: torch.cat([h[:, 1:], h[:, :1]], 1)),
    "aten.mean.dim moves": then(lambda m, h: h - h.mean(0)),
    "aten.t.default moves": then(lambda m, h: h.view(HIDDEN, -1).t().reshape(h.shape).view(-1, HIDDEN)),
    "aten.mm.default multiplies": then(lambda m, h: h @ (h.t() @ h) / 100),
    "aten._local_scalar_dense": then(lambda m, h: h if h.sum() > 0 else -h),
    "calls tolist": then(lambda m, h: h * m.u.bias.tolist()[0]),
    "calls register_hook": then(clipping),
    "StraightThrough": then(lambda m, h: StraightThrough.apply(h)),
    "aten.add_.Tensor changes total": with_buffer,
    "changes norm.num_batches_tracked": then(lambda m, h: m.norm(h), norm=nn.BatchNorm1d(HIDDEN)),
    "aten.fill_.Tensor changes a part": then(overwriting),
    "changes an attribute": then(counting, count=0),
    "changes an attribute or a variable": then(lambda m, h: m.kept.append(h) or h * len(m.kept), kept=[]),
    "random numbers outside PyTorch": then(lambda m, h: h * random.random()),
    "draws random numbers outside": then(lambda m, h: h * numpy.random.rand()),
    "names default_rng": then(lambda m, h: h * numpy.random.default_rng(0).random()),
    "the cell's u has a hook": lambda: with_hook("forward_pre"),
    "u has a hook": lambda: with_hook("full_backward"),
    "scale_grad_by_freq": lambda: simple(
        lambda m, x, h: elman(m, x + m.e(x.argmax(1)), h), e=nn.Embedding(FEATURES, FEATURES, scale_grad_by_freq=True)
    ),
    "aten.add.Tensor has 1e-38": then(lambda m, h: (h.relu() + 1e-38).log() / 100),
    "aten.where.self has 1e-40": then(lambda m, h: torch.where(h > 0, h, 1e-40).log() / 100),
    "output is a tuple": lambda: simple(lambda m, x, h: ((h, x), elman(m, x, h))),
}


@pytest.mark.parametrize("named", OBSTACLES)
def test_an_obstacle_is_named_and_the_loop_runs(named, auto, launches):
    layer, arguments = layer_of(OBSTACLES[named]()), inputs()
    twin = copy.deepcopy(layer)

    def seeded(module):
        random.seed(0)
        numpy.random.seed(0)
        return evaluate(module, *arguments)

    with lstm_triton.use_backend("auto"):
        how = lstm_triton.explain(layer, *arguments)
        assert how.path == "reference" and named in how.reason
        with pytest.warns(RuntimeWarning, match=named):
            got = seeded(layer)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            layer(*arguments)
    with lstm_triton.use_backend("reference"):
        assert_identical(got, seeded(twin))
    with lstm_triton.use_backend("triton"), pytest.raises(RuntimeError, match=named):
        layer(*arguments)
    assert launches == []


def test_the_bits_of_a_state_are_not_its_value(auto):
    layer = layer_of(then(lambda m, h: h.half().view(torch.bfloat16).float())())
    with torch.no_grad():
        assert "aten.view.dtype" in lstm_triton.explain(layer, *inputs()).reason


def test_a_cpu_runs_the_loop_with_no_warning():
    layer, arguments = lstm_triton.Recurrent(simple(elman)), [each.cpu() for each in inputs()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer(*arguments)
    assert lstm_triton.explain(layer, *arguments).reason == "the tensors are on cpu"


@dataclass(slots=True)
class Config:
    scale: float = 1.0


class Scaled(nn.Module):
    """Every factor is applied outside the loop, so that all versions share their kernels."""

    of_class = 1.0

    def __init__(self):
        super().__init__()
        self.w, self.u, self.before = nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.Identity()
        self.number, self.listed, self.config, self.array = 1.0, [1.0], Config(), numpy.ones(1)
        self.options, self.tensor = SimpleNamespace(by_name={"scale": 1.0}), torch.ones((), device=DEVICE)
        self.register_buffer("buffer", torch.ones(()))
        enclosed = 1.0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.enclose, self.enclosed = enclose, lambda: enclosed

    def forward(self, x, h, given=1.0):
        given = given["scale"] if isinstance(given, dict) else given
        scale = self.number * self.listed[0] * self.config.scale * self.options.by_name["scale"] * float(self.array[0])
        scale *= self.of_class * SCALE * self.enclosed() * given * (1 if self.training else 2)
        return elman(self, self.before(x) * scale * self.tensor * self.buffer, h)


CHANGES = {
    "eval": lambda cell, patch: cell.eval(),
    "an attribute": lambda cell, patch: setattr(cell, "number", 2.0),
    "a list": lambda cell, patch: cell.listed.insert(0, 2.0),
    "an object with slots": lambda cell, patch: setattr(cell.config, "scale", 2.0),
    "a nested dictionary": lambda cell, patch: cell.options.by_name.update(scale=2.0),
    "an array": lambda cell, patch: cell.array.fill(2),
    "a class attribute": lambda cell, patch: patch.setattr(Scaled, "of_class", 2.0),
    "a global": lambda cell, patch: patch.setitem(globals(), "SCALE", 2.0),
    "a closure": lambda cell, patch: cell.enclose(2.0),
    "a submodule": lambda cell, patch: setattr(cell, "before", nn.Tanh()),
    "a submodule's forward": lambda cell, patch: setattr(cell.before, "forward", torch.tanh),
    "a submodule of the same kind": lambda cell, patch: setattr(cell, "u", nn.Linear(HIDDEN, HIDDEN).to(DEVICE)),
    "a tensor attribute": lambda cell, patch: setattr(cell, "tensor", randn(FEATURES)),
    "a buffer's values": lambda cell, patch: cell.buffer.fill_(2),
    "a parameter's data": lambda cell, patch: setattr(cell.u.weight, "data", randn(HIDDEN, HIDDEN) / 5),
    "a parametrization": lambda cell, patch: nn.utils.parametrize.register_parametrization(cell.u, "bias", nn.ReLU()),
}


def assert_follows(layer, arguments, change):
    with torch.no_grad():
        before = layer(*arguments)[0]
        change()
        after = layer(*arguments)[0]
        with lstm_triton.use_backend("reference"):
            want = getattr(layer, "_orig_mod", layer)(*arguments)[0]
    assert (after - want).abs().max() < 5e-3 < 0.05 < (before - want).abs().max()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, launches, monkeypatch):
    layer = layer_of(Scaled())
    assert_follows(layer, inputs(), lambda: CHANGES[name](layer.cell, monkeypatch))
    assert len(launches) == 2


class Options(dict):
    pass


class Schedule(NamedTuple):
    factor: float = 1.0

    def now(self):
        return self.factor * SCALE


def reading(read, held=None):
    """A layer whose input is scaled by `read(held)`."""
    return layer_of(simple(lambda m, x, h: elman(m, x * read(held), h)))


HOLDERS = {
    "a Python module": lambda: ModuleType("settings_of_a_project"),
    "a function": lambda: lambda: None,
    "a parameter": lambda: nn.Parameter(torch.ones(1)),
    "a dictionary's subclass": Options,
    "a scheduler": lambda: torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1),
    "a number in shared memory": lambda: multiprocessing.Value("d"),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_changed_attribute_is_noticed_on(name, kernels):
    held = HOLDERS[name]()
    held.value = 1.0
    assert_follows(reading(lambda held: held.value, held), inputs(steps=1), lambda: setattr(held, "value", 2.0))


@pytest.mark.parametrize("name", list(HOLDERS)[:5])
def test_a_new_attribute_is_noticed_on(name, kernels):
    held = HOLDERS[name]()
    layer = reading(lambda held: getattr(held, "gain", 1.0), held)
    assert_follows(layer, inputs(steps=1), lambda: setattr(held, "gain", 2.0))


@pytest.mark.parametrize("wrap", [UserDict, ChainMap, MappingProxyType, lambda entries: entries.get])
def test_a_wrapped_dictionary_is_watched(wrap, kernels):
    held = wrap(entries := {"scale": 1.0})
    layer = reading(lambda held: held("scale") if callable(held) else held["scale"], held)
    assert_follows(layer, inputs(steps=1), lambda: getattr(held, "data", entries).update(scale=2.0))


def test_the_methods_of_a_named_tuple_are_watched(kernels, monkeypatch):
    layer = reading(lambda held: held.now(), Schedule())
    assert_follows(layer, inputs(steps=1), lambda: monkeypatch.setitem(globals(), "SCALE", 2.0))


@pytest.mark.parametrize("is_bound", [False, True])
def test_what_the_method_of_a_library_reads_is_watched(is_bound, kernels):
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], lr=1.0), 1, gamma=2.0)
    scheduler.optimizer.step()
    if is_bound:
        layer = reading(lambda held: held()[0], scheduler.get_last_lr)
    else:
        layer = reading(lambda held: held.get_last_lr()[0], scheduler)
    assert_follows(layer, inputs(steps=1), scheduler.step)


def test_a_cell_that_logs_is_fused(kernels):
    layer = reading(lambda held: held.debug("a step") or 2.0, logging.getLogger("a_project"))
    assert lstm_triton.explain(layer, *inputs()).path == "resident"


def test_a_new_global_is_noticed(kernels, monkeypatch):
    layer = reading(lambda _: globals().get("LATE_SCALE", 1.0))
    assert_follows(layer, inputs(steps=1), lambda: monkeypatch.setitem(globals(), "LATE_SCALE", 2.0))


def test_a_global_that_the_step_creates_stays_real(auto):
    def read(_):
        global MADE_ONCE
        if "MADE_ONCE" not in globals():
            MADE_ONCE = torch.full((1,), 2.0, device=DEVICE)
        return MADE_ONCE

    with pytest.warns(RuntimeWarning, match="changes an attribute or a variable"):
        reading(read)(*inputs())
    assert globals().pop("MADE_ONCE").tolist() == [2.0]


@pytest.mark.parametrize("read", [lambda _: float(os.getenv("GAIN", "1")), lambda _: 1.0 + ("GAIN" in os.environ)])
def test_the_environment_is_watched(read, kernels, monkeypatch):
    monkeypatch.delenv("GAIN", raising=False)
    assert_follows(reading(read), inputs(steps=1), lambda: monkeypatch.setenv("GAIN", "2"))


def test_what_a_cached_function_reads_is_watched(kernels):
    options = {"scale": 1.0}
    cached = functools.cache(lambda: options["scale"])
    layer = reading(lambda held: held(), cached)
    assert_follows(layer, inputs(steps=1), lambda: options.update(scale=2.0) or cached.cache_clear())


def test_a_module_that_the_step_imports_is_watched(kernels, monkeypatch):
    def read(_):
        from settings_of_a_project import value

        return value

    monkeypatch.setitem(sys.modules, "settings_of_a_project", settings := ModuleType("settings_of_a_project"))
    settings.value = 1.0
    assert_follows(reading(read), inputs(steps=1), lambda: setattr(settings, "value", 2.0))


@pytest.mark.parametrize("size", [None, 4])
def test_a_trace_leaves_no_tensor_in_a_cache(size, auto):
    made = functools.lru_cache(size)(lambda width: torch.full((width,), 2.0, device=DEVICE))
    layer, arguments = reading(lambda held: held(FEATURES), made), inputs()
    with pytest.warns(RuntimeWarning, match="functools"):
        got = layer(*arguments)
    assert made(FEATURES).tolist() == [2.0] * FEATURES
    with lstm_triton.use_backend("reference"):
        assert torch.equal(got[0], layer(*arguments)[0])


def test_a_cached_parametrization_is_computed_once_and_stays_real(kernels):
    layer, arguments, found = layer_of(simple(elman)), inputs(), []
    parametrize.register_parametrization(layer.cell.u, "weight", nn.Dropout(0.5))  # one mask for all steps
    for backend, seed in (("triton", 0), ("triton", 1), ("reference", 1)):
        torch.manual_seed(seed)
        with parametrize.cached(), lstm_triton.use_backend(backend):
            output = layer(*arguments)[0]
            found.append((output, layer.cell.u.weight, *torch.autograd.grad(output.sum(), list(layer.parameters()))))
    torch.testing.assert_close(found[1], found[2], atol=1e-2, rtol=1e-2)


def test_a_wrong_width_raises_as_the_loop_does_and_logs_nothing(auto, monkeypatch):
    logged = []
    monkeypatch.setattr("logging.Logger.callHandlers", lambda logger, record: logged.append(record))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer_of(simple(elman))(*inputs(hidden=HIDDEN + 1))
    assert logged == []


@pytest.mark.parametrize("name", ["eval", "an attribute", "a global", "a submodule of the same kind"])
def test_a_change_is_noticed_when_compiled(name, launches, monkeypatch):
    torch.compiler.reset()
    layer = layer_of(Scaled())
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_follows(compiled, inputs(), lambda: CHANGES[name](layer.cell, monkeypatch))
    assert len(launches) == 2


def test_a_change_that_compiled_code_makes_is_noticed(kernels):
    torch.compiler.reset()
    layer, arguments = layer_of(Scaled()), inputs()

    def run(number):
        layer.cell.number = number
        return layer(*arguments)[0]

    with torch.no_grad():
        torch.testing.assert_close(torch.compile(run, backend="aot_eager")(2), run(2))


def test_a_changed_constant_is_noticed(kernels):
    given = {"scale": 1.0}
    assert_follows(layer_of(Scaled()), (*inputs(), given), lambda: given.update(scale=2.0))
    arguments = [*inputs(), 1.0]
    assert_follows(layer_of(Scaled()), arguments, lambda: arguments.__setitem__(2, 2.0))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_runs_at_every_step_until_it_is_removed(everywhere, auto, launches):
    layer, (x, h), calls = layer_of(simple(elman)), inputs(), []
    register = nn.modules.module.register_module_forward_hook if everywhere else layer.cell.u.register_forward_hook
    with lstm_triton.use_backend("auto"):
        layer(x, h)
        with register(lambda module, *rest: calls.append(module)), pytest.warns(RuntimeWarning, match="hook"):
            layer(x, h)
        layer(x, h)
    assert (calls.count(layer.cell.u), len(launches)) == (len(x), 2)


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], traces.record
    monkeypatch.setattr(traces, "record", lambda *arguments: made.append(None) or record(*arguments))
    return made


def test_what_changes_nothing_is_not_traced_again(kernels, recordings):
    layer = layer_of(Scaled()).requires_grad_(False)
    for steps in (2, 3, 4):
        layer.cell.tensor = torch.rand((), device=DEVICE)
        layer.train()(*inputs(steps=steps))
        layer.eval()(*inputs(steps=steps))
    assert len(recordings) == 2


def test_a_cell_that_keeps_changing_gets_the_loop_until_it_settles(auto, recordings):
    layer, arguments = layer_of(Scaled()).requires_grad_(False), inputs(steps=1)
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        for number in range(traces.FREE_FINGERPRINTS + 5):
            layer.cell.number = float(number)
            layer(*arguments)
    assert len(recordings) == traces.FREE_FINGERPRINTS
    for _ in range(traces.CALLS_THAT_LAST):
        layer(*arguments)
    assert lstm_triton.explain(layer, *arguments).path == "resident"


def test_tracing_draws_no_random_number(kernels):
    layer, arguments = layer_of(Cell(lambda m, x, h: torch.dropout(h, 0.5, True))), inputs()
    draws = []
    for explains in (False, True):
        torch.manual_seed(0)
        if explains:
            assert lstm_triton.explain(layer, *arguments).path == "streamed"
        draws.append(torch.rand(4, device=DEVICE))
    assert torch.equal(*draws)
