"""torch.compile, and the operators behind it."""

import pytest
import torch
from support import assert_within, make, sequence, state, tolerance
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, rnn_tf32


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_functional_is_one_operator_for_any_length(device):
    assert not torch._dynamo.config.allow_rnn
    module, counter = make("lstm", 20, device=device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lstm_triton.functional.lstm, backend=counter, fullgraph=True)
    for steps, batch in [(3, 2), (4, 3), (7, 4), (9, 6)]:
        x = sequence(module, steps, batch)
        got, want = compiled(x, module.all_weights)[0], module(x)[0]
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), module.all_weights[0]) for y in (got, want)))
    assert counter.frame_count == 2  # once for the first shape, and once for all the others
    assert [str(node.target) for node in counter.graphs[1].graph.nodes].count("lstm_triton.stack_forward") == 1


@pytest.mark.parametrize(
    "kind, backend, extras",
    [
        ("lstm", "inductor", ()),
        ("gru", "inductor", ("lengths", "reset", "trace")),
        ("projected", "aot_eager", ("lengths",)),
        ("peephole", "aot_eager", ("trace",)),
        ("textbook_gru", "eager", ()),
    ],
)
def test_modules(kind, backend, extras, device):
    module = make(kind, 20, device=device, num_layers=2, batch_first=True)
    x, hx = sequence(module, 4, 3), state(module, 3)
    offered = {"lengths": torch.tensor([4, 0, 2]), "reset": torch.rand(3, 4) < 0.3, "trace": True}
    extras = {name: offered[name] for name in extras}
    with torch._dynamo.config.patch(allow_rnn=True):
        got = evaluate(torch.compile(module, backend=backend, fullgraph=True), x, hx, **extras)
    assert_within(got, evaluate_in_float64(module, x, hx, **extras), tolerance(module, x, hx, **extras))


def test_a_module_without_the_flag_runs_outside_the_graph(device):
    module = make("lstm", 20, device=device)
    x = sequence(module, 4, 3)
    torch.testing.assert_close(
        torch.compile(lambda x: module(x * 2)[0] + 1, backend="aot_eager")(x), module(x * 2)[0] + 1
    )


def test_cells(device):
    cell, x = lstm_triton.LSTMCell(5, 20).to(device), torch.randn(3, 5).to(device)
    got = evaluate(torch.compile(cell, backend="aot_eager", fullgraph=True), x)
    assert_within(got, evaluate_in_float64(cell, x), TOLERANCES["float32"])


def test_autocast_and_no_grad(device):
    module = make("lstm", 20, device=device)
    x, compiled = (
        sequence(module, 4, 3),
        torch.compile(lstm_triton.functional.lstm, backend="aot_eager", fullgraph=True),
    )
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(compiled(x, module.all_weights), module(x))


def test_compiled_code_follows_the_backend_and_the_tf32_setting(launches):
    module = make("lstm", 20)
    x, compiled = (
        sequence(module, 2, 3),
        torch.compile(lstm_triton.functional.lstm, backend="aot_eager", fullgraph=True),
    )
    compiled(x, module.all_weights)
    with lstm_triton.use_backend("reference"):
        compiled(x, module.all_weights)
    with rnn_tf32(False):
        compiled(x, module.all_weights)
    with torch.backends.cudnn.flags(enabled=False):
        compiled(x, module.all_weights)
    assert launches == ["resident_forward", "streamed_forward", "streamed_forward"]


def test_torch_func_inside_compile(device):
    module = make("gru", 20, device=device)
    weights = [[p.detach() for p in module.parameters()]]
    gradient = torch.func.grad(lambda x: lstm_triton.functional.gru(x, weights)[0].square().sum())
    x = sequence(module, 3, 2)
    torch.testing.assert_close(torch.compile(gradient, backend="aot_eager", fullgraph=True)(x), gradient(x))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "lstm_triton":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind, lengths", [("lstm", None), ("lstm", torch.tensor([2, 1])), ("projected", None)])
def test_opcheck(kind, lengths, device):
    module = make(kind, 20, device=device, num_layers=2, bidirectional=True, batch_first=lengths is None)
    x, hx = sequence(module, 11, 2), state(module, 2)
    with Recorder() as recorder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)  # only then does the fallback use the operators
        evaluate(module, x, hx, lengths=lengths)
    operators = dict(recorder.calls)
    assert {"stack_forward", "stack_backward"} <= {each._opname for each in operators}
    for operator, args in operators.items():
        args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        if operator._opname != "stack_backward":
            tree_map_only(torch.Tensor, lambda each: each.requires_grad_(each.is_floating_point()), args)
        torch.library.opcheck(operator, args)
