"""TorchScript, torch.export and ONNX."""

import io

import onnxruntime
import pytest
import torch
from support import STOCK, make, pack, sequence, state
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map

import lstm_triton

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def assert_close(got, want):
    torch.testing.assert_close(tree_map(torch.Tensor.cpu, got), tree_map(torch.Tensor.cpu, want), rtol=0, atol=2e-3)


class Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)


class Ragged(Model):
    def forward(self, x, hx, lengths):
        return self.rnn(x, hx, lengths=lengths)


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", STOCK)
@needs_torchscript
def test_script(kind, device):
    model = Model(make(kind, 20, device=device, bidirectional=True))
    x, fused = sequence(model.rnn, 4, 3), type(model.rnn)
    assert_close(reloaded(torch.jit.script(model))(x), model(x))
    assert type(model.rnn) is fused
    script, packed = torch.jit.script(model.rnn), pack(model.rnn, x, torch.tensor([2, 4, 1]))
    hx, single = state(model.rnn, 3), state(model.rnn)
    assert_close(script.forward_padded(x[:, 0], single), model.rnn(x[:, 0], single))
    assert_close(*[tree_leaves(call(packed, hx)) for call in (script.forward_packed, model.rnn)])


@needs_torchscript
def test_script_with_packed_input_and_cells(device):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.lstm, self.gru = (
                lstm_triton.LSTM(5, 20),
                lstm_triton.LSTMCell(20, 20),
                lstm_triton.GRUCell(20, 20),
            )

        def forward(self, x: nn.utils.rnn.PackedSequence):
            return self.gru(self.lstm(self.rnn(x)[1][0][0])[0])

    model = Mixed().to(device)
    x = pack(model.rnn, sequence(model.rnn, 4, 3), torch.tensor([2, 4, 1]))
    assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("kind, option", [("peephole", "peephole"), ("textbook_gru", "reset_after")])
@needs_torchscript
def test_script_refuses_what_it_would_get_wrong(kind, option):
    with pytest.raises(NotImplementedError, match=option):
        torch.jit.script(Model(make(kind, 20)))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:Output nr")  # its check allows only 1e-5
@pytest.mark.parametrize("kind", STOCK)
@needs_torchscript
def test_trace_runs_other_shapes(kind, device):
    model = Model(make(kind, 20, device=device, num_layers=2, batch_first=True))
    traced, x = reloaded(torch.jit.trace(model, sequence(model.rnn, 4, 3))), sequence(model.rnn, 6, 2)
    assert_close(traced(x), model(x))


@pytest.mark.parametrize("kind", ["lstm", "peephole"])
@needs_torchscript
def test_trace_of_a_bare_parametrized_layer(kind):
    layer = nn.utils.parametrizations.weight_norm(make(kind, 20, device="cpu"), "weight_hh_l0")
    traced, x = reloaded(torch.jit.trace(layer, sequence(layer, 4, 3))), sequence(layer, 4, 3)
    assert_close(traced(x), layer(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_export_with_a_dynamic_batch(kind, strict, device):
    model = Model(make(kind, 20, device=device, num_layers=2))
    with torch._dynamo.config.patch(allow_rnn=strict):
        program = torch.export.export(
            model, (sequence(model.rnn, 4, 3),), dynamic_shapes=({1: Dim("batch")},), strict=strict
        )
    assert f"aten.{kind}.input" in str(program.graph) and "ops.lstm_triton" not in str(program.graph)
    x = sequence(model.rnn, 4, 5)
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "gru", "projected"])
def test_export_with_a_dynamic_length(kind, strict, device):
    model = Model(make(kind, 20, device=device, num_layers=2, batch_first=True))
    with torch._dynamo.config.patch(allow_rnn=strict):
        shapes = ({0: Dim("batch"), 1: Dim("steps")},)
        program = torch.export.export(model, (sequence(model.rnn, 4, 3),), dynamic_shapes=shapes, strict=strict)
    for steps in (7, 1):
        x = sequence(model.rnn, steps, 5)
        assert_close(program.module()(x), model(x))


def test_export_with_lengths(device):
    model, batch = Ragged(make("lstm", 20, device=device, bidirectional=True)), Dim("batch")
    example = sequence(model.rnn, 4, 3), state(model.rnn, 3), torch.tensor([4, 0, 2], device=device)
    shapes = {0: Dim("steps"), 1: batch}, ({1: batch}, {1: batch}), {0: batch}
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), file := io.BytesIO())
    other = sequence(model.rnn, 6, 2), state(model.rnn, 2), torch.tensor([3, 6], device=device)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(*other), model(*other))


def test_fx_keeps_a_layer_whole(device):
    model = Ragged(make("lstm", 20, device=device))
    traced = torch.fx.symbolic_trace(model)
    inputs = sequence(model.rnn, 4, 3), state(model.rnn, 3), torch.tensor([4, 0, 2])
    assert [node.target for node in traced.graph.nodes if node.op.startswith("call")] == ["rnn"]
    assert_close(traced(*inputs), model(*inputs))
    cells, x = nn.Sequential(lstm_triton.GRUCell(5, 20, device=device)), inputs[0][0]
    assert_close(torch.fx.symbolic_trace(cells)(x), cells(x))


def run_onnx(proto, *inputs):
    session = onnxruntime.InferenceSession(proto, providers=["CPUExecutionProvider"])
    feed = {spec.name: each.cpu().numpy() for spec, each in zip(session.get_inputs(), tree_leaves(inputs), strict=True)}
    return [torch.from_numpy(each) for each in session.run(None, feed)]


def recurrent_nodes(proto):
    return [node.op_type for node in proto.graph.node if node.op_type in ("LSTM", "GRU", "RNN")]


@pytest.mark.parametrize("kind", ["lstm", "peephole", "gru", "textbook_gru", "tanh", "relu"])
def test_onnx_is_one_node(kind, device):
    model = Model(make(kind, 20, device=device, bidirectional=True, batch_first=True, bias=kind != "tanh")).eval()
    shapes = ({0: Dim("batch"), 1: Dim("steps")},)
    proto = torch.onnx.export(model, (sequence(model.rnn, 4, 3),), dynamic_shapes=shapes, verbose=False).model_proto
    assert recurrent_nodes(proto) == [model.rnn.mode.split("_")[0]]
    x = sequence(model.rnn, 6, 2)
    assert_close(run_onnx(proto.SerializeToString(), x), tree_leaves(model(x)))


def test_onnx_with_lengths(device):
    model = Ragged(make("lstm", 20, device=device, bidirectional=True, num_layers=2)).eval()
    inputs = sequence(model.rnn, 4, 3), state(model.rnn, 3), torch.tensor([4, 0, 2], device=device)
    proto = torch.onnx.export(model, inputs, verbose=False).model_proto
    assert recurrent_nodes(proto) == ["LSTM", "LSTM"]
    assert_close(run_onnx(proto.SerializeToString(), *inputs), tree_leaves(model(*inputs)))


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
@needs_torchscript
def test_onnx_through_the_tracer(device):
    import onnx

    model = Model(make("lstm", 20, device=device)).eval()
    x = sequence(model.rnn, 4, 3)
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
    assert recurrent_nodes(onnx.load_from_string(file.getvalue())) == ["LSTM"]
    assert_close(run_onnx(file.getvalue(), x), tree_leaves(model(x)))


class Packing(Model):
    def forward(self, x, lengths):
        return nn.utils.rnn.pad_packed_sequence(self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[0])[0]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
def test_onnx_through_the_tracer_with_packing_and_another_batch():
    model = Packing(make("lstm", 20, device="cpu", bidirectional=True)).eval()
    example, other = [(sequence(model.rnn, n[0], len(n)), torch.tensor(n)) for n in ([4, 2, 1], [6, 3])]
    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    torch.onnx.export(model, example, file := io.BytesIO(), dynamo=False, input_names=list(axes), dynamic_axes=axes)
    assert_close(run_onnx(file.getvalue(), *other), [model(*other)])


def test_onnx_unrolls_what_it_has_no_node_for():
    model = Model(make("projected", 20, device="cpu")).eval()
    x = sequence(model.rnn, 3, 2)
    proto = torch.onnx.export(model, (x,), verbose=False).model_proto
    assert_close(run_onnx(proto.SerializeToString(), x), tree_leaves(model(x)))
