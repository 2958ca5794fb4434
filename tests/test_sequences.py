"""Packed input, lengths, reset and trace."""

import pytest
import torch
from support import DEVICE, LAYERS, ON_GPU, assert_identical, check, make, pack, sequence, state
from torch.nn.utils.rnn import PackedSequence

from lstm_triton import functional, use_backend
from lstm_triton.measure.accuracy import evaluate, rnn_tf32

pytestmark = pytest.mark.usefixtures("kernels")
LENGTHS = torch.tensor([3, 0, 5, 1, 0, 0, 2, 3, 1])
FAMILIES = [
    ("lstm", "tf32", 20),
    ("gru", "tf32", 129),
    ("lstm", "float32", 20),
    ("projected", "tf32", 20),
    ("textbook_gru", "tf32", 20),
]


@pytest.mark.parametrize("kind, precision, hidden", FAMILIES)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed(kind, precision, hidden, is_sorted, launches):
    module = make(kind, hidden, precision, num_layers=2, bidirectional=True)
    lengths = LENGTHS.sort(descending=True).values if is_sorted else LENGTHS
    x = pack(module, sequence(module, 6, 9), lengths + 1, is_sorted)
    check(module, precision, x, state(module, 9))
    assert ("resident_forward" in launches) == (precision == "tf32" and kind != "textbook_gru")
    y = module(x)[0]
    assert isinstance(y, PackedSequence) and all(a is b for a, b in zip(y[1:], x[1:], strict=True))


@pytest.mark.parametrize("kind, precision, hidden", FAMILIES)
def test_lengths_with_nan_in_the_padding(kind, precision, hidden):
    module = make(kind, hidden, precision, num_layers=2, bidirectional=True)
    x, hx, padding = sequence(module, 6, 9), state(module, 9), torch.arange(6)[:, None] >= LENGTHS
    x[padding] = torch.nan
    got = check(module, precision, x, hx, lengths=LENGTHS)
    assert not got["result[0]"][padding].any() and not got["gradient of argument[0]"][padding].any()
    h0, h_n = (hx[0], got["result[1][0]"]) if module.mode == "LSTM" else (hx, got["result[1]"])
    assert torch.equal(h_n[:, LENGTHS == 0], h0[:, LENGTHS == 0])


@pytest.mark.parametrize("bidirectional", [False, True])
def test_lengths_where_backward_reads_the_output(bidirectional):
    module = make("lstm", 20, bidirectional=bidirectional)
    check(module, "tf32", sequence(module, 6, 9), None if bidirectional else state(module, 9), lengths=LENGTHS)


@pytest.mark.parametrize("kind", ["lstm", "projected"])
@pytest.mark.parametrize("precision", ["tf32", "float32"])
def test_nan_in_the_gradient_of_padding_goes_nowhere(precision, kind):
    module = make(kind, 20, bidirectional=True)
    with rnn_tf32(precision == "tf32"):
        y = module(sequence(module, 6, 9), lengths=LENGTHS)[0]
    y.backward(torch.where(y == 0, torch.nan, 1.0))
    assert all(p.grad.isfinite().all() for p in module.parameters())


@pytest.mark.parametrize("in_cluster", [False, True])
def test_rounds_of_different_lengths_keep_the_exchange_in_step(in_cluster, shared_plan):
    shared_plan(3, 64, 2, in_cluster)
    module, lengths = make("lstm", 129), torch.tensor([0] * 16 + [1] * 16 + [0] * 16 + [4, 2, 0] * 6)
    check(module, "tf32", sequence(module, 5, 66), state(module, 66), lengths=lengths, reset=torch.rand(5, 66) < 0.3)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_lengths_out_of_range_on_the_gpu_are_clamped(dtype, monkeypatch):
    if not ON_GPU:  # the simulator's are on the CPU, where they are refused
        monkeypatch.setattr("lstm_triton.runtime.sequences._check_range", lambda *arguments: None)
    module = make("lstm", 20, bidirectional=True)
    x, limits = sequence(module, 4, 4), torch.iinfo(dtype)
    got = evaluate(module, x, lengths=torch.tensor([limits.min, -1, 5, limits.max], dtype=dtype, device=DEVICE))
    assert_identical(got, evaluate(module, x, lengths=torch.tensor([0, 0, 4, 4])))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_lengths_on_the_gpu_never_wait_for_it():
    module = make("lstm", 20)
    x, lengths = sequence(module, 6, 9), LENGTHS.cuda()
    module(x, lengths=lengths)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(x, lengths=lengths)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.weight_hh_l0.grad.any()


@pytest.mark.parametrize("kind, precision, hidden", FAMILIES)
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "lengths"])
def test_reset(kind, precision, hidden, lengths):
    module = make(kind, hidden, precision, num_layers=2, batch_first=True)
    check(module, precision, sequence(module, 6, 9), state(module, 9), reset=torch.rand(9, 6) < 0.3, lengths=lengths)


def test_reset_forgets_a_nan():
    module = make("lstm", 20)
    x, reset = sequence(module, 4, 2), torch.zeros(4, 2, dtype=torch.bool)
    x[1], reset[2] = torch.nan, True
    assert torch.equal(module(x, reset=reset)[0][2:], module(x[2:], reset=reset[2:])[0])


def test_unbatched_with_everything():
    module = make("lstm", 20, batch_first=True)
    extras = {"lengths": torch.tensor(4), "reset": torch.tensor([0, 0, 1, 0, 0]).bool(), "trace": True}
    got = check(module, "tf32", sequence(module, 5, 1)[0], state(module), **extras)
    assert got["result[2]['c']"].shape == (1, 5, 20)


@pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind != "relu"])
def test_trace(kind):
    module = make(kind, 20, num_layers=2, bidirectional=True, batch_first=True)
    x = sequence(module, 6, 9)
    check(module, "tf32", x, state(module, 9), lengths=LENGTHS, trace=True)
    y, _, trace = module(x, state(module, 9), lengths=LENGTHS, trace=True)
    assert "".join(trace) == {"LSTM": "ifgohc", "GRU": "rznh", "RNN_TANH": "ah"}[module.mode]
    assert [name for name, each in trace.items() if each.requires_grad] == (["h", "c"] if "c" in trace else ["h"])
    assert all(each.shape[:3] == (4, 9, 6) for each in trace.values())
    assert torch.equal(torch.cat([trace["h"][2], trace["h"][3]], -1), y)


def test_trace_obeys_the_cell_equation():
    module = make("lstm", 20)
    t = module(sequence(module, 5, 3), trace=True)[2]
    want = t["f"][:, 1:] * t["c"][:, :-1] + t["i"][:, 1:] * t["g"][:, 1:]
    torch.testing.assert_close(t["c"][:, 1:], want)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64, torch.uint8])
def test_done_masks_and_listed_lengths_mean_what_the_plain_tensors_do(dtype, batch_first):
    module = make("lstm", 20, batch_first=batch_first)
    x, hx = sequence(module, 5, 9), state(module, 9)
    reset = (torch.rand(x.shape[:2]) < 0.4).to(DEVICE)
    with torch.no_grad():
        want = module(x, hx, lengths=LENGTHS, reset=reset)
        for done in (reset.to(dtype), reset.to(dtype)[..., None], reset.to("cpu", dtype)[..., None]):
            torch.testing.assert_close(module(x, hx, lengths=LENGTHS.tolist(), reset=done), want, rtol=0, atol=0)


def test_done_masks_and_listed_lengths_without_a_batch_and_compiled():
    module, x, done = make("gru", 9, device="cpu"), torch.randn(4, 5), torch.tensor([[0.0], [0.0], [1.0], [0.0]])
    with use_backend("reference"):
        want = module(x, lengths=torch.tensor(3), reset=done[:, 0].bool())
        for run in (functional.gru, torch.compile(functional.gru, backend="aot_eager", fullgraph=True)):
            torch.testing.assert_close(run(x, module.all_weights, lengths=[3], reset=done), want)
