"""`patch` sends PyTorch's own operators to the kernels."""

import copy
import io
import threading

import pytest
import torch
from support import DEVICE, STOCK, assert_within, pack, sequence, state
from torch import nn

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, map_floats
from lstm_triton.torch_internals import STOCK_OPERATORS

LOOPS = ["resident_forward", "resident_backward"]


@pytest.fixture(autouse=True)
def pytorch_is_left_as_it_was():
    yield
    lstm_triton.unpatch()
    assert all(getattr(torch, name) is getattr(torch._VF, name) is stock for name, stock in STOCK_OPERATORS.items())


def operators_run(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run()
    return [event.name for event in profiler.events()]


def in_float64(module, *args):
    return evaluate(copy.deepcopy(module).double(), *map_floats(torch.Tensor.double, args))


def test_a_stock_layer_runs_on_the_kernels_until_the_block_ends(launches):
    lstm = nn.LSTM(5, 20).to(DEVICE)
    args = sequence(lstm, 3, 2), state(lstm, 2)
    with lstm_triton.patch():
        got = evaluate(lstm, *args)
    assert_within(got, in_float64(lstm, *args), TOLERANCES["tf32"])
    lstm(*args)
    assert launches == LOOPS and type(lstm) is nn.LSTM


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", STOCK)
def test_every_layer_follows_the_backend_and_gives_pytorchs_results(kind, bias, packed, backend):
    module = STOCK[kind](5, 9, num_layers=2, bias=bias, batch_first=True, bidirectional=True)
    x = sequence(module, 4, 3)
    args = pack(module, x, torch.tensor([2, 4, 1])) if packed else x, state(module, 3)
    with lstm_triton.patch(), lstm_triton.use_backend(backend):
        got, names = evaluate(module, *args), operators_run(lambda: module(*args))
    assert_within(got, in_float64(module, *args), TOLERANCES["float32"])
    assert sum(name.startswith("lstm_triton::") for name in names) == 1, "the fallback must not come back in"
    assert any(name.removeprefix("aten::") in STOCK_OPERATORS for name in names) == (backend == "auto")


@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *sizes: nn.RNNCell(*sizes, False, "relu")]
)
def test_cells(make):
    cell, x = make(5, 9), torch.randn(3, 5)
    with lstm_triton.patch():
        got, names = evaluate(cell, x), operators_run(lambda: cell(x))
    assert_within(got, in_float64(cell, x), TOLERANCES["float32"])
    assert sum(name.startswith("lstm_triton::") for name in names) == 1


def test_the_operators_take_their_own_arguments():
    gru, x, h = nn.GRU(5, 9), torch.randn(3, 2, 5), torch.randn(1, 2, 9)
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "train": False, "bidirectional": False}
    options |= {"hx": h, "params": list(gru.parameters())}
    calls = [
        lambda: torch.gru(input=x, batch_first=False, **options),
        lambda: torch.gru(data=x.flatten(0, 1), batch_sizes=torch.tensor([2, 2, 2]), **options),
        lambda: torch._VF.gru_cell(x[0], h[0], gru.weight_ih_l0, gru.weight_hh_l0, b_hh=gru.bias_hh_l0),
    ]
    wanted = [call() for call in calls]
    with lstm_triton.patch(), lstm_triton.use_backend("reference"):
        torch.testing.assert_close([call() for call in calls], wanted)
        with pytest.raises(RuntimeError, match="got 4 weights for 2 layers"):
            torch.gru(x, batch_first=False, **options | {"num_layers": 2})


def test_patches_nest_overlap_and_reach_other_threads():
    lstm, x = nn.LSTM(5, 9), torch.randn(3, 2, 5)

    def is_patched():
        return "lstm_triton::lstm" in operators_run(lambda: lstm(x))

    lstm_triton.patch()
    with pytest.raises(ZeroDivisionError), lstm_triton.patch():
        kept = torch.lstm
        raise ZeroDivisionError
    seen = []
    (thread := threading.Thread(target=lambda: seen.append(is_patched()))).start()
    thread.join(60)
    assert seen == [True]
    with lstm_triton.patch():
        lstm_triton.unpatch()
        assert not is_patched()
    zeros = [torch.zeros(1, 2, 9)] * 2
    names = operators_run(lambda: kept(x, zeros, list(lstm.parameters()), True, 1, 0.0, False, False, False))
    assert "lstm_triton::lstm" not in names


@pytest.mark.filterwarnings("ignore")
def test_tools_that_want_stock_layers_still_work():
    model, x = nn.Sequential(nn.LSTM(4, 8)), torch.randn(3, 2, 4)
    want = model(x)
    with lstm_triton.patch():
        for graph in (torch.jit.script(model), torch.jit.trace(model, x)):
            torch.jit.save(graph, io.BytesIO())  # which refuses a call of Python
            torch.testing.assert_close(graph(x), want)
        program = torch.export.export(model, (x,))
        assert "lstm_triton" not in program.graph_module.code
        torch.testing.assert_close(program.module()(x), want)
        quantized = torch.ao.quantization.quantize_dynamic(model, {nn.LSTM})
        assert "Quantized" in repr(quantized)
        torch.testing.assert_close(quantized(x), want, atol=0.05, rtol=0)


def test_dynamo_compiles_stock_modules_during_a_patch_and_after_it(launches):
    lstm, cell, graphs = nn.LSTM(5, 20).to(DEVICE), nn.GRUCell(5, 9), []
    x = sequence(lstm, 3, 2)

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch._dynamo.reset()
    torch._dynamo.trace_rules.clear_lru_cache()
    with lstm_triton.patch(), torch._dynamo.config.patch(allow_rnn=True):
        got = torch.compile(lstm, backend=record, fullgraph=True)(x)
    torch.testing.assert_close(got, lstm(x), atol=2e-3, rtol=0)
    torch.compile(cell, backend=record, fullgraph=True)(torch.randn(3, 5))
    assert launches == LOOPS[:1] and "stack_forward" in graphs[0] and "gru_cell" in graphs[1]


def test_as_a_decorator_it_is_refused_and_leaves_nothing_patched():
    stock = torch.lstm
    with pytest.raises(TypeError, match="cannot decorate"):
        lstm_triton.patch()(lambda: None)
    assert torch.lstm is stock
