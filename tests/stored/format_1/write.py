"""Writes the files in this folder. They stand for what users of version 0.1.0 have on disk, so never rewrite them.

It must run on the code of commit eeddf45, under torch 2.11, on a machine without a GPU:

    git worktree add ../released eeddf45
    PYTHONPATH=../released:../released/tests:tests/stored python tests/stored/format_1/write.py
"""

import copy
import re
from pathlib import Path

import ptxsim
import torch
from evaluation import evaluate
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import lstm_triton

HERE, RELEASED = Path(__file__).parent, Path(lstm_triton.__file__).parents[1]
FEATURES, HIDDEN = 3, 6
MODULES = {
    "lstm": ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    "lstm_peephole": ("LSTM", {"peephole": True, "bidirectional": True}),
    "lstm_projected": ("LSTM", {"proj_size": 2, "num_layers": 2}),
    "gru": ("GRU", {"bias": False}),
    "gru_textbook": ("GRU", {"reset_after": False}),
    "rnn_tanh": ("RNN", {}),
    "rnn_relu": ("RNN", {"nonlinearity": "relu"}),
    "lstm_cell": ("LSTMCell", {}),
    "gru_cell": ("GRUCell", {}),
    "rnn_cell": ("RNNCell", {"nonlinearity": "relu"}),
}


def example(module, *inputs, differentiate=True):
    """Inputs, and what the reference makes of them in float64."""
    with lstm_triton.use_backend("reference"):
        expected = evaluate(copy.deepcopy(module).double(), inputs, torch.float64, differentiate=differentiate)
    return {"inputs": inputs, "expected": {name: each.float() for name, each in expected.items()}}


def write_modules():
    modules = {name: getattr(lstm_triton, kind)(FEATURES, HIDDEN, **more) for name, (kind, more) in MODULES.items()}
    state_dicts = {
        name: {"class": kind, "sizes": (FEATURES, HIDDEN), "options": more, "state_dict": modules[name].state_dict()}
        for name, (kind, more) in MODULES.items()
    }
    torch.save(state_dicts, HERE / "state_dicts.pt")
    modules["converted"] = lstm_triton.convert(nn.Sequential(nn.Linear(FEATURES, 4), nn.GRU(4, HIDDEN)))
    modules["called"] = lstm_triton.LSTM(FEATURES, HIDDEN)
    for backend in ("auto", "triton"):
        with lstm_triton.use_backend(backend):
            modules["called"](torch.randn(4, 2, FEATURES))[0].sum().backward()
    examples = {}
    for name, module in modules.items():
        torch.save(module, HERE / "modules" / f"{name}.pt")
        examples[name] = example(module, torch.randn(*(() if "cell" in name else (4,)), 2, FEATURES))
    torch.save(examples, HERE / "module_examples.pt")


class Ragged(nn.Module):
    def __init__(self, rnn, **options):
        super().__init__()
        self.rnn, self.options = rnn, options

    def forward(self, x, hx, lengths, reset=None):
        return self.rnn(x, hx, lengths=lengths, reset=reset, **self.options)


class WithGradients(nn.Module):
    """Returns the gradients of an LSTM too."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, hx, lengths):
        x, *hx = (each.detach().requires_grad_() for each in (x, *hx))
        weights = {name: each.detach().requires_grad_() for name, each in self.model.named_parameters()}
        y, (h_n, c_n) = torch.func.functional_call(self.model, weights, (x, tuple(hx), lengths))
        return y, *torch.autograd.grad((y, h_n, c_n), [x, *hx, *weights.values()], (y.cos(), h_n, c_n))


def ragged_inputs(rnn, steps, batch, reset=False):
    lead = (rnn.num_layers * (1 + rnn.bidirectional), batch)
    h = torch.randn(*lead, rnn.proj_size or HIDDEN)
    hx = (h, torch.randn(*lead, HIDDEN)) if rnn.mode == "LSTM" else h
    inputs = (torch.randn(steps, batch, FEATURES), hx, steps - torch.arange(batch) % steps)
    return (*inputs, torch.rand(steps, batch) < 0.3) if reset else inputs


def write_program(name, model, inputs, dynamic_shapes=None, grad=True, backward=False):
    for place, backend in (("fallback", "auto"), ("kernels", "triton")):
        with lstm_triton.use_backend(backend), torch.set_grad_enabled(grad):
            program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
            if backward:  # torch.export does not follow autograd, but it keeps what make_fx has recorded
                program = torch.export.export(make_fx(WithGradients(program.module()))(*inputs), inputs)
        assert "lstm_triton.layer_forward" in str(program.graph)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # paths of the machine that wrote it
        torch.export.save(program, HERE / "programs" / f"{name}_{place}.pt2")


def write_programs():
    examples = {}

    model = Ragged(lstm_triton.LSTM(FEATURES, HIDDEN, peephole=True), trace=True)
    inputs = ragged_inputs(model.rnn, 4, 3, reset=True)
    write_program("peephole_reset_trace", model, inputs)
    examples["peephole_reset_trace"] = [example(model, *inputs)]

    model = Ragged(lstm_triton.GRU(FEATURES, HIDDEN, reset_after=False))
    shapes = ({0: Dim("steps", max=999), 1: Dim("batch")}, {1: Dim("batch")}, {0: Dim("batch")})
    inputs, others = ragged_inputs(model.rnn, 4, 3), ragged_inputs(model.rnn, 7, 5)
    write_program("textbook_gru_dynamic", model, inputs, shapes)
    examples["textbook_gru_dynamic"] = [example(model, *inputs), example(model, *others)]

    model = Ragged(lstm_triton.LSTM(FEATURES, HIDDEN, proj_size=2))
    inputs = ragged_inputs(model.rnn, 4, 3)
    write_program("projected", model, inputs)
    examples["projected"] = [example(model, *inputs)]

    model = Ragged(lstm_triton.GRU(FEATURES, HIDDEN, num_layers=2))
    inputs = ragged_inputs(model.rnn, 4, 3)
    write_program("gru_without_grad", model, inputs, grad=False)
    examples["gru_without_grad"] = [example(model, *inputs)]

    model = Ragged(lstm_triton.LSTM(FEATURES, HIDDEN, bidirectional=True))
    inputs = ragged_inputs(model.rnn, 4, 3)
    write_program("backward", model, inputs, backward=True)
    examples["backward"] = [example(WithGradients(model), *inputs, differentiate=False)]

    torch.save(examples, HERE / "program_examples.pt")


def write_pages():
    """As text, so that no formatter changes them."""
    for page in [RELEASED / "README.md", *RELEASED.glob("docs/*.md")]:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
            (HERE / "pages" / f"{page.stem}.txt").write_text("\n".join(blocks))


if __name__ == "__main__":
    assert lstm_triton.__version__ == "0.1.0" and HERE.parents[2].resolve() != RELEASED.resolve()
    assert torch.__version__.startswith("2.11.")
    print(f"writing with the code in {RELEASED}")
    for folder in ("modules", "programs", "pages"):
        (HERE / folder).mkdir(exist_ok=True)
    torch.manual_seed(0)
    ptxsim.install()
    write_modules()
    write_programs()
    write_pages()
