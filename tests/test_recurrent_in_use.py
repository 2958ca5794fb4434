"""`Recurrent` with the rest of PyTorch."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from support import DEVICE, ON_GPU, assert_identical, assert_within
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from user_cells import FEATURES, HIDDEN, check, elman, inputs, layer_of, randn, simple

import lstm_triton
from lstm_triton import cells
from lstm_triton.call import KernelError
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, map_floats
from lstm_triton.measure.timing import graphed

LENGTHS = torch.tensor([4, 0, 2])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layer_norm_gru(**options):
    return layer_of(cells.LayerNormGRU(FEATURES, HIDDEN), **options)


class Within(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, *arguments):
        return self.run(self.layer, *arguments)


@pytest.mark.parametrize("make, states", [(cells.LayerNormLSTM, 2), (nn.GRUCell, 1)])
def test_autocast_gives_the_types_of_the_loop(make, states, kernels):
    def run(layer, *arguments):
        with torch.autocast(DEVICE, torch.bfloat16):
            return layer(*arguments)

    layer, arguments = layer_of(make(FEATURES, HIDDEN)), inputs(states)
    got = evaluate(Within(layer, run), *arguments)
    assert run(lambda *given: lstm_triton.explain(layer, *given), *arguments).precision == "bfloat16"
    assert_within(got, evaluate_in_float64(layer, *arguments), TOLERANCES["bfloat16"])
    with lstm_triton.use_backend("reference"):
        looped = evaluate(Within(layer, run), *arguments)
    assert [each.dtype for each in got.values()] == [each.dtype for each in looped.values()]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.optional)])
def test_one_compiled_graph_serves_every_length(backend, launches):
    layer, counter = layer_norm_gru(batch_first=True), CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for steps in (4, 5, 7):
        x, h = inputs(steps=steps)
        got = evaluate(compiled, x.transpose(0, 1), h, lengths=LENGTHS)
        assert_within(got, evaluate_in_float64(layer, x.transpose(0, 1), h, lengths=LENGTHS), TOLERANCES["tf32"])
    assert counter.frame_count == 2  # once for the first length, and once for all the others
    assert launches == ["resident_forward", "resident_backward"] * 3


def test_our_cell_with_zoneout_and_autocast_compiles(launches):
    layer, (x, h) = layer_of(cells.Zoneout(lstm_triton.RNNCell(FEATURES, HIDDEN), 0.0)), inputs()
    with torch.autocast(DEVICE, torch.bfloat16):
        got = evaluate(torch.compile(layer, backend="aot_eager", fullgraph=True), x, h)
    assert_within(got, evaluate_in_float64(layer, x, h), TOLERANCES["bfloat16"])
    assert len(launches) == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_loop_on_the_cpu(fullgraph):
    layer, arguments = layer_norm_gru().cpu(), [each.cpu() for each in inputs()]
    got = evaluate(torch.compile(layer, backend="aot_eager", fullgraph=fullgraph), *arguments, lengths=LENGTHS)
    assert_within(got, evaluate_in_float64(layer, *arguments, lengths=LENGTHS), TOLERANCES["float32"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_from_the_first_call(reentrant, kernels):
    layer, (x, h) = layer_of(cells.Zoneout(nn.RNNCell(FEATURES, HIDDEN), 0.3)), inputs()
    found = []
    for run in (lambda *given: checkpoint(layer, *given, use_reentrant=reentrant), layer):
        torch.manual_seed(0)
        layer.zero_grad()
        run(x.requires_grad_(), h)[0].square().sum().backward()
        found.append({name: each.grad for name, each in layer.named_parameters()})
    assert_identical(*found)


def test_explaining_a_model_keeps_its_cells_fused(launches):
    model = Within(layer_of(lstm_triton.LSTMCell(FEATURES, HIDDEN)), lambda layer, *given: layer(*given))
    (line,) = lstm_triton.explain(model, *inputs(2))
    assert (line.layer, line.shape, line.path) == ("layer", "LSTMCell T=4 B=3 H=20", "resident") and line.source
    assert launches == ["resident_forward"]


def test_a_weight_that_changes_its_type_before_backward_is_refused(kernels):
    layer = layer_of(nn.RNNCell(FEATURES, HIDDEN))
    loss = layer(*inputs())[0].sum()
    layer.half()
    with pytest.raises(RuntimeError, match="changed between the forward and the backward"):
        loss.backward()


def test_second_derivatives(kernels):
    def penalty(layer, x, h):
        (slope,) = torch.autograd.grad(layer(x, h, lengths=LENGTHS)[0].square().sum(), x, create_graph=True)
        return slope.square()

    module, arguments = Within(layer_norm_gru(), penalty), inputs()
    assert_within(evaluate(module, *arguments), evaluate_in_float64(module, *arguments), TOLERANCES["tf32"])


def test_a_second_derivative_has_the_masks_of_the_first(kernels):
    layer, (x, h) = layer_of(cells.Zoneout(nn.RNNCell(FEATURES, HIDDEN), 0.3)), inputs()
    loss = layer(x.requires_grad_(), h)[0].sum()
    slopes = [torch.autograd.grad(loss, x, retain_graph=True, create_graph=again) for again in (False, True)]
    torch.testing.assert_close(*slopes, atol=5e-3, rtol=0)


def test_transforms_and_export_get_the_loop(launches):
    layer, (x, h) = layer_of(simple(elman)), inputs()
    with lstm_triton.use_backend("reference"):
        want = evaluate(layer, x, h)
    torch.testing.assert_close(torch.vmap(layer, (0, None))(x[None], h)[0][0], want["result[0]"])
    torch.testing.assert_close(torch.export.export(layer, (x, h)).module()(x, h)[0], want["result[0]"])
    assert launches == []


def test_functional_call_and_inference_mode(launches):
    layer, (x, h) = layer_of(simple(elman)), inputs()
    other = {name: randn(*each.shape) / 4 for name, each in layer.named_parameters()}
    with torch.inference_mode():
        layer(x, h)
        got = torch.func.functional_call(layer, other, (x * 1, h))
    layer.load_state_dict(other)
    torch.testing.assert_close(got, layer(x, h))
    assert len(launches) == 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_used_layer_is_its_own(clone, kernels):
    layer, arguments = layer_norm_gru(), inputs()
    before = evaluate(layer, *arguments)
    twin = clone(layer)
    nn.init.zeros_(layer.cell.linear.weight)
    assert_identical(evaluate(twin, *arguments), before)
    assert list(layer.state_dict()) == ["cell.linear.weight", "cell.norm.weight", "cell.norm.bias"]


def test_no_tensor_outlives_its_layer_or_its_call(kernels):
    layer, (x, h) = layer_norm_gru(), inputs()
    layer(x, h)[0].sum().backward()
    references = weakref.ref(x), weakref.ref(layer.cell.linear.weight)
    del x
    gc.collect()
    assert references[0]() is None
    del layer
    gc.collect()
    assert references[1]() is None


@pytest.mark.parametrize("failing, path", [("_loops", "reference"), ("Passes.backward", "resident")])
def test_a_kernel_that_fails_leaves_the_loop(failing, path, auto, monkeypatch):
    def fail(*arguments):
        raise KernelError("no compiler")

    monkeypatch.setattr(f"lstm_triton.kernels.traced.passes.{failing}", fail)
    with pytest.warns(RuntimeWarning, match="no compiler"):
        check(layer_norm_gru(), "tf32", *inputs(), path=path)


@pytest.mark.optional
@pytest.mark.parametrize("make, states", [(nn.GRUCell, 1), (cells.LiGRU, 1), (partial(cells.SLSTM, heads=2), 4)])
def test_the_products_of_a_large_call(make, states, kernels, monkeypatch):
    monkeypatch.setattr("lstm_triton.backend.matmul.MOST_SMALL_PRODUCT", 0)
    x, state = inputs(states)
    check(layer_of(make(FEATURES, HIDDEN)), "tf32", x, map_floats(lambda each: each.abs() + 1, state))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_cuda_graph_follows_its_input(kernels):
    layer, (x, state) = layer_of(cells.LayerNormLSTM(FEATURES, 200)), inputs(2, 200)

    def step():
        return torch.autograd.grad(layer(x, state)[0].square().sum(), list(layer.parameters()))

    replay = graphed(step)
    x.normal_()
    torch.testing.assert_close(replay(), step(), atol=0, rtol=0)
