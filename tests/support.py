"""Layers, inputs and comparisons that many tests share."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, faults, rnn_tf32, tolerance_for

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = {"float32": torch.float32, "tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
LAYERS = {
    "lstm": lstm_triton.LSTM,
    "peephole": partial(lstm_triton.LSTM, peephole=True),
    "projected": partial(lstm_triton.LSTM, proj_size=7),
    "gru": lstm_triton.GRU,
    "textbook_gru": partial(lstm_triton.GRU, reset_after=False),
    "tanh": lstm_triton.RNN,
    "relu": partial(lstm_triton.RNN, nonlinearity="relu"),
}
STOCK = {
    "lstm": torch.nn.LSTM,
    "projected": partial(torch.nn.LSTM, proj_size=7),
    "gru": torch.nn.GRU,
    "tanh": torch.nn.RNN,
    "relu": partial(torch.nn.RNN, nonlinearity="relu"),
}


@contextmanager
def matmul_tf32(enabled):
    matmul = torch.backends.cuda.matmul
    found, matmul.fp32_precision = matmul.fp32_precision, "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = found


def sized(simulated, on_gpu):
    return on_gpu if ON_GPU else simulated


def make(kind, hidden, precision="tf32", features=5, device=DEVICE, **options):
    """Weights, like all test data, are drawn on the CPU, so that a seed means the same numbers on any device."""
    return LAYERS[kind](features, hidden, dtype=DTYPES[precision], **options).to(device)


def randn(module, *shape):
    weight = next(module.parameters())
    return torch.randn(shape, dtype=weight.dtype).to(weight.device)


def sequence(module, steps, batch):
    return randn(module, *((batch, steps) if module.batch_first else (steps, batch)), module.input_size)


def state(module, *batch):
    lead = (module.num_layers * (1 + module.bidirectional), *batch)
    h = randn(module, *lead, module.proj_size or module.hidden_size)
    return (h, randn(module, *lead, module.hidden_size)) if module.mode == "LSTM" else h


def pack(module, x, lengths, enforce_sorted=False):
    return pack_padded_sequence(x, lengths.cpu(), module.batch_first, enforce_sorted)


def tolerance(module, *args, gradient_scale=None, **kwargs):
    """For this call under the current settings: float32 gets TF32's tolerance only where it runs at TF32 accuracy."""
    return tolerance_for(module, *args, **kwargs)


def assert_within(got, want, limit):
    """Bounds each whole tensor, and each of its gates, units, samples and steps."""
    found = faults(got, want, limit)
    assert not found, "\n".join(found)


def check(module, precision, *args, **kwargs):
    """Every result and gradient against the float64 reference. Returns them."""
    with rnn_tf32(precision == "tf32"):
        got = evaluate(module, *args, **kwargs)
        limit = min(TOLERANCES[precision], tolerance(module, *args, **kwargs))
    assert_within(got, evaluate_in_float64(module, *args, **kwargs), limit)
    return got


def allocated_bytes(run):
    """By the tensors that the package makes while `run` runs, whether or not they outlive it."""
    sizes = []

    class Counter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "empty" in function.__name__:
                sizes.append(result.nbytes)
            return result

    with Counter():
        run()
    return sum(sizes)


def kept_bytes(run, *known):
    """What autograd keeps for the backward pass of `run`, beside the `known` tensors."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    others = storages.keys() - {each.untyped_storage().data_ptr() for each in known}
    return sum(storages[address].nbytes() for address in others)


def assert_identical(got, want):
    assert [name for name in want if not torch.equal(got[name], want[name])] == []
