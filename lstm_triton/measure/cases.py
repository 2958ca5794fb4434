"""The calls that `lstm-triton check` compares with float64: few, because each compiles its own kernels."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from .. import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, explain, use_backend
from .accuracy import TOLERANCES, errors, evaluate, evaluate_in_float64, faults, named_floats, rnn_tf32, tolerance_for

FEATURES = 12


@dataclass(frozen=True)
class Case:
    name: str
    layer: type[nn.Module]
    hidden: int
    precision: str  # a key of TOLERANCES
    steps: int = 12
    batch: int = 19
    sequences: str = "full"  # or "packed", "lengths" or "reset"
    autocast: bool = False  # float32 weights and inputs, run in `precision`
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision.replace("tf32", "float32"))

    def call(self, device: torch.device) -> tuple[nn.Module, tuple[Any, Any], dict[str, Any]]:
        """The module, arguments and keywords. They are drawn on the CPU, so every GPU is given the same numbers."""
        torch.manual_seed(0)
        dtype = torch.float32 if self.autocast else self.dtype
        module = self.layer(FEATURES, self.hidden, **self.options).to(device, dtype)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape).to(device, dtype)

        is_cell = isinstance(module, nn.RNNCellBase)
        x: Any = draw(self.batch, FEATURES) if is_cell else draw(self.steps, self.batch, FEATURES)
        layers = self.options.get("num_layers", 1) * (1 + self.options.get("bidirectional", False))
        lead = (self.batch,) if is_cell else (layers, self.batch)
        h, c = draw(*lead, self.options.get("proj_size", self.hidden)), draw(*lead, self.hidden)
        lengths, reset = torch.randint(1, self.steps + 1, (self.batch,)), torch.rand(self.steps, self.batch) < 0.1
        if self.sequences == "packed":
            x = pack_padded_sequence(x, lengths, enforce_sorted=False)
        keywords = {"lengths": {"lengths": lengths.to(device)}, "reset": {"reset": reset.to(device)}}
        state = (h, c) if isinstance(module, (nn.LSTM, nn.LSTMCell)) else h
        return module, (x, state), keywords.get(self.sequences, {})


_BOTH_WAYS = {"bidirectional": True}
CASES = (
    # Resident, in one block
    Case("lstm-narrow", LSTM, 40, "tf32", sequences="lengths", options=_BOTH_WAYS),
    Case("gru-narrow", GRU, 128, "float16", sequences="reset"),
    Case("rnn-narrow", RNN, 20, "bfloat16", sequences="packed"),
    # Resident, in several blocks that exchange their states
    Case("lstm-shared", LSTM, 250, "tf32", batch=37, options=_BOTH_WAYS),
    Case("lstm-shared-bfloat16", LSTM, 513, "bfloat16", steps=6, batch=100),
    Case("gru-shared", GRU, 384, "float16"),
    Case("peephole-autocast", LSTM, 130, "bfloat16", autocast=True, options={"peephole": True}),
    Case("lstm-parked", LSTM, 1000, "tf32", steps=4, batch=70),
    # Resident, with the layers of a stack side by side
    Case("stack-narrow", GRU, 100, "float16", steps=40, sequences="lengths", options={"num_layers": 3}),
    Case("stack-shared", LSTM, 256, "tf32", steps=40, options={"num_layers": 2}),
    # Streamed
    Case("lstm-exact", LSTM, 70, "float32", options=_BOTH_WAYS),
    Case("relu-exact", RNN, 20, "float32", options={"nonlinearity": "relu"}),
    Case("lstm-wide", LSTM, 1100, "float16", steps=3, batch=128),
    Case("textbook-gru", GRU, 70, "tf32", options={"reset_after": False}),
    # A projection that is cheap to fold into the recurrent weights, and one that is not
    Case("projection-narrow", LSTM, 32, "tf32", options={"proj_size": 24}),
    Case("projection-wide", LSTM, 1100, "tf32", steps=3, batch=5, options={"proj_size": 40}),
    # A single step
    Case("lstm-cell", LSTMCell, 70, "float32"),
    Case("gru-cell", GRUCell, 70, "bfloat16"),
    Case("rnn-cell-autocast", RNNCell, 70, "float16", autocast=True),
    Case("lstm-one-step", LSTM, 70, "tf32", steps=1),
    # More than 4096 rows (steps times batch), where cuBLAS does the large matmuls
    Case("many-rows-tf32", LSTM, 16, "tf32", steps=65, batch=64),
    Case("many-rows-exact", RNN, 16, "float32", steps=65, batch=64),
    Case("many-rows-float16", GRU, 16, "float16", steps=65, batch=64),
    Case("many-rows-autocast", RNN, 16, "bfloat16", steps=65, batch=64, autocast=True),
)


class Finding(NamedTuple):
    path: str
    error: float  # the largest of any whole result or gradient
    limit: float
    faults: list[str]


def examine(case: Case, device: torch.device) -> Finding:
    """Training and inference, which are compiled apart."""
    module, args, keywords = case.call(device)
    want = evaluate_in_float64(module, *args, **keywords)
    autocast = torch.autocast(device.type, case.dtype if case.autocast else None, enabled=case.autocast)
    with use_backend("triton"), rnn_tf32(case.precision != "float32"), autocast:
        path = explain(module, *args, **keywords).path
        limit = min(TOLERANCES[case.precision], tolerance_for(module, *args, **keywords))
        got = evaluate(module, *args, **keywords)
        with torch.no_grad():
            inferred = named_floats(module.eval()(*args, **keywords), "result")
    got |= {f"{name} in inference": each for name, each in inferred.items()}
    want |= {f"{name} in inference": want[name] for name in inferred}
    return Finding(path, max(errors(got, want).values()), limit, faults(got, want, limit))
