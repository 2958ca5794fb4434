"""Bad input is refused before any launch, with torch.nn's exception types."""

import pytest
import torch
from support import DEVICE
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils._pytree import tree_map_only

import lstm_triton


def t(*shape, **options):
    return torch.zeros(shape, **{"device": DEVICE} | options)


LAYER_CASES = {
    "rank 1": lambda: (t(5), None),
    "rank 4": lambda: (t(3, 2, 1, 5), None),
    "features": lambda: (t(3, 2, 6), None),
    "no steps": lambda: (t(0, 2, 5), None),
    "input dtype": lambda: (t(3, 2, 5, dtype=torch.float64), None),
    "integer input": lambda: (t(3, 2, 5, dtype=torch.int64), None),
    "state batch": lambda: (t(3, 2, 5), t(1, 3, 9)),
    "state width": lambda: (t(3, 2, 5), t(1, 2, 8)),
    "state layers": lambda: (t(3, 2, 5), t(2, 2, 9)),
    "unbatched state": lambda: (t(3, 2, 5), t(1, 9)),
    "batched state": lambda: (t(3, 5), t(1, 1, 9)),
    "state dtype": lambda: (t(3, 2, 5), t(1, 2, 9, dtype=torch.float64)),
    "state device": lambda: (t(3, 2, 5), t(1, 2, 9, device="meta")),
    "input device": lambda: (t(3, 2, 5, device="meta"), None),
}
CELL_CASES = {
    "rank 3": lambda: (t(3, 2, 5), None),
    "features": lambda: (t(2, 6), None),
    "input dtype": lambda: (t(2, 5, dtype=torch.float64), None),
    "state rank": lambda: (t(2, 5), t(1, 2, 9)),
    "state batch": lambda: (t(2, 5), t(3, 9)),
    "state width": lambda: (t(2, 5), t(2, 8)),
}


@pytest.mark.parametrize(
    "name, case",
    [(name, case) for name in ("LSTM", "GRU", "RNN") for case in LAYER_CASES]
    + [(name, case) for name in ("LSTMCell", "GRUCell", "RNNCell") for case in CELL_CASES],
)
def test_the_same_exception_as_torch(name, case, launches):
    x, h = (CELL_CASES if "Cell" in name else LAYER_CASES)[case]()
    hx = (h, h) if h is not None and "LSTM" in name else h
    on_cpu = tree_map_only(torch.Tensor, lambda each: each if each.is_meta else each.cpu(), (x, hx))
    with pytest.raises(Exception) as theirs:  # cuDNN lets some of these pass
        getattr(nn, name)(5, 9)(*on_cpu)
    with pytest.raises(theirs.type) as ours:
        getattr(lstm_triton, name)(5, 9, device=DEVICE)(x, hx)
    if "Cell" in name and case in ("features", "state batch", "state width"):
        assert str(ours.value) == str(theirs.value)
    assert not launches


@pytest.mark.parametrize(
    "extras, error, message",
    [
        ({"lengths": "33"}, TypeError, "a list or an integer tensor, got str"),
        ({"lengths": [3, 2.5]}, TypeError, "hold integers, got float"),
        ({"lengths": [True, True]}, TypeError, "hold integers, got bool"),
        ({"lengths": [[3, 3]]}, TypeError, "hold integers, got list"),
        ({"lengths": [torch.tensor(2.5)] * 2}, TypeError, "integer tensor, got torch.float32"),
        ({"lengths": []}, ValueError, r"shape \[2\]"),
        ({"lengths": [3, 4]}, ValueError, "got 3 to 4"),
        ({"lengths": torch.ones(2)}, TypeError, "integer tensor, got torch.float32"),
        ({"lengths": torch.ones(2, dtype=torch.bool)}, TypeError, "integer tensor"),
        ({"lengths": torch.ones(3, dtype=torch.int64)}, ValueError, r"shape \[2\]"),
        ({"lengths": torch.tensor(1)}, ValueError, r"shape \[2\]"),
        ({"lengths": torch.tensor([12, 2])}, ValueError, "between 0 and the input's 3 steps, got 2 to 12"),
        ({"lengths": torch.tensor([-4, 2], dtype=torch.int8)}, ValueError, "got -4 to 2"),
        ({"hx": (torch.zeros(1, 2, 9), None)}, TypeError, "must be a tensor, got NoneType"),
        ({"hx": (None, torch.zeros(1, 2, 9))}, TypeError, "must be a tensor, got NoneType"),
        ({"reset": [[0, 1]] * 3}, TypeError, "tensor of bools, or of 0 and 1, got list"),
        ({"reset": torch.full((3, 2), 0.5)}, ValueError, "only 0 and 1, got 0.5"),
        ({"reset": torch.full((3, 2), torch.nan)}, ValueError, "only 0 and 1, got nan"),
        ({"reset": torch.ones(3, 2, 2)}, ValueError, r"or \[3, 2, 1\], got"),
        ({"reset": torch.ones(2, 3, dtype=torch.bool)}, ValueError, r"shape \[3, 2\]"),
    ],
)
def test_bad_arguments(extras, error, message, device):
    with pytest.raises(error, match=message):
        lstm_triton.LSTM(5, 9, device=device)(t(3, 2, 5, device=device), **extras)


def test_a_cell_refuses_half_a_state(device):
    with pytest.raises(TypeError, match="must be a tensor, got NoneType"):
        lstm_triton.LSTMCell(5, 9, device=device)(t(2, 5, device=device), (t(2, 9, device=device), None))


def test_torch_func_refuses_lengths_out_of_range():
    gru, x = lstm_triton.GRU(5, 9), torch.zeros(3, 2, 5)
    for transform in (torch.func.grad, lambda function: torch.func.vmap(function, (1, 0))):
        with pytest.raises(ValueError, match="got -4 to 12"):
            transform(lambda x, lengths: gru(x, lengths=lengths)[0].sum())(x, torch.tensor([12, -4]))


def test_compiled_code_refuses_lengths_out_of_range(device):
    weights = lstm_triton.GRU(5, 9, device=device).all_weights
    with pytest.raises(RuntimeError, match="lengths must lie between"):
        torch.compile(lstm_triton.functional.gru, backend="aot_eager", fullgraph=True)(
            t(3, 2, 5, device=device), weights, lengths=torch.tensor([4, 1])
        )


@pytest.mark.parametrize("extra", ["packed", "lengths", "reset"])
def test_a_graph_capture_refuses_what_it_would_read_from_the_cpu(extra, launches, monkeypatch):
    monkeypatch.setattr("lstm_triton.runtime.sequences.is_capturing", lambda x: True)
    offered = {"lengths": torch.tensor([3, 1]), "reset": torch.zeros(3, 2, dtype=torch.bool)}
    x = pack_sequence([t(3, 5)]) if extra == "packed" else t(3, 2, 5)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        lstm_triton.LSTM(5, 9, device=DEVICE)(x, **{name: offered[name] for name in offered.keys() & {extra}})
    assert not launches


def test_reset_has_no_reverse():
    with pytest.raises(ValueError, match="bidirectional"):
        lstm_triton.GRU(5, 9, bidirectional=True, device=DEVICE)(t(3, 2, 5), reset=t(3, 2, dtype=torch.bool))


def test_bad_packed_input(launches):
    lstm = lstm_triton.LSTM(5, 9, device=DEVICE)
    with pytest.raises(RuntimeError, match="Expected 5, got 6"):
        lstm(pack_sequence([t(3, 6)]))
    with pytest.raises(RuntimeError, match="hidden"):
        lstm(pack_sequence([t(3, 5)]), (t(1, 2, 9), t(1, 2, 9)))
    with pytest.raises(ValueError, match="PackedSequence"):
        lstm(pack_sequence([t(3, 5)]), lengths=torch.tensor([3]))
    with pytest.raises(RuntimeError, match="sorted_indices has 1 entries for 2"):
        lstm(PackedSequence(t(3, 5), torch.tensor([2, 1]), t(1, dtype=torch.int64)), (t(1, 2, 9), t(1, 2, 9)))
    for sizes in ([2, 2], [1, 2], [4, -1]):
        with pytest.raises(RuntimeError, match="batch_sizes"):
            lstm(PackedSequence(t(3, 5), torch.tensor(sizes)))
    assert not launches


def test_bad_weights(launches):
    lstm = lstm_triton.LSTM(5, 9, num_layers=2, device=DEVICE)
    with pytest.raises(ValueError, match="a list of tensors for each layer"):
        lstm_triton.functional.lstm(t(3, 2, 5), list(lstm.parameters()))
    lstm.weight_hh_l1.data = t(36, 8)
    with pytest.raises(RuntimeError, match=r"weight_hh size \(36, 9\)"):
        lstm(t(3, 2, 5))
    assert not launches
