"""The accuracy check itself: it must catch a fault in one part of a tensor, and never fail rounding."""

import pytest
import torch
from support import assert_within, check, make, randn, sequence, state, tolerance

import lstm_triton
from lstm_triton.definitions import lstm
from lstm_triton.measure.accuracy import (
    TOLERANCES,
    errors,
    evaluate,
    evaluate_in_float64,
    faults,
    rnn_tf32,
    upstream_gradients,
)
from lstm_triton.measure.workload import Workload

BFLOAT16 = TOLERANCES["bfloat16"]


@pytest.fixture(scope="module")
def wide():
    """The float64 results of the bfloat16 case of 513 units in test_kernels.py."""
    torch.manual_seed(0)
    module = make("lstm", 513, "bfloat16", device="cpu", bidirectional=True)
    return evaluate_in_float64(module, sequence(module, 4, 33), state(module, 33))


@pytest.mark.parametrize(
    "name, index, factor, where",
    [
        ("result[0]", (..., -1), 0.3, "index 1025 of axis 2"),
        ("result[0]", (slice(None), 32), 0.85, "index 32 of axis 1"),
        ("result[1][1]", (1, slice(None), -1), 0.4, "index 512 of axis 2"),
        ("gradient of argument[0]", (slice(None), 7), 0.85, "index 7 of axis 1"),
        ("gradient of argument[1][0]", (0, slice(None), 512), 0.5, "index 512 of axis 2"),
        ("gradient of weight_hh_l0", (2 * 513 - 1,), 0, "gate 1, index 512 of axis 0"),
        ("gradient of weight_hh_l0", (slice(None), 512), 0.5, "index 512 of axis 1"),
        ("gradient of weight_ih_l0_reverse", (slice(3 * 513, None),), 0.93, "gate 3"),
        ("gradient of bias_hh_l0", (slice(513),), 0.93, "gate 0"),
    ],
)
def test_a_fault_that_the_whole_norm_hides(wide, name, index, factor, where):
    got = {key: each.bfloat16() for key, each in wide.items()}
    assert not faults(got, wide, BFLOAT16)
    got[name][index] *= factor
    assert errors(got, wide)[name] < BFLOAT16
    with pytest.raises(AssertionError, match=where):
        assert_within(got, wide, BFLOAT16)


def test_a_zeroed_last_unit_fails_in_every_result(wide):
    for name in ("result[0]", "result[1][0]", "result[1][1]"):
        got = {name: wide[name].index_fill(-1, torch.tensor(wide[name].shape[-1] - 1), 0)}
        assert "of axis 2" in faults(got, {name: wide[name]}, 2 * BFLOAT16)[0]


def test_one_wrong_step_among_many():
    want = {"y": torch.randn(2000, 3, 8, dtype=torch.float64)}
    got = {"y": want["y"].index_fill(0, torch.tensor(1999), 0)}
    assert errors(got, want)["y"] < BFLOAT16 and "index 1999 of axis 0" in faults(got, want, BFLOAT16)[0]


@pytest.mark.parametrize("kind", ["lstm", "projected"])
def test_a_gate_far_smaller_than_the_others_is_held_to_its_own_size(kind):
    module = make(kind, 20, device="cpu", bias=False)
    want = evaluate_in_float64(module, sequence(module, 5, 3) * 1e-6)
    got = {name: each.float() for name, each in want.items()}
    got["gradient of weight_ih_l0"][:20] *= 1.04
    assert max(errors(got, want).values()) < 1e-6
    assert "weight_ih_l0, gate 0" in faults(got, want, TOLERANCES["tf32"])[0]


@pytest.mark.parametrize("shape", [(100_000,), (1, 1, 5000), (3000, 2), (400, 16), (40, 30, 20)])
def test_noise_at_the_limit_passes_whatever_cancels(shape):
    for _ in range(10):
        want, noise = torch.randn(2, *shape, dtype=torch.float64)
        want[..., 0] *= 1e-9
        noise *= 0.95e-3 * want.norm() / noise.norm()
        assert not faults({"y": want + noise}, {"y": want}, 1e-3)


def test_empty_zero_and_nan_tensors():
    want = {"empty": torch.zeros(3, 0), "zero": torch.zeros(4, 4), "scalar": torch.tensor(2.0)}
    assert not faults(want, want, 1e-6)
    for value in (1e-20, torch.nan):
        assert len(faults(want | {"zero": torch.full((4, 4), value)}, want, 1e-6)) == 1


def test_float32_gets_the_tolerance_of_the_path_that_runs(device):
    module, cell = make("lstm", 8, device=device), lstm_triton.LSTMCell(5, 8).to(device)
    x = sequence(module, 3, 2)
    on_kernels = lstm_triton.explain(module, x).path != "aten"
    assert tolerance(module, x) == TOLERANCES["tf32" if on_kernels else "float32"]
    assert tolerance(cell, x[0]) == TOLERANCES["float32"]
    with rnn_tf32(False):
        assert tolerance(module, x) == TOLERANCES["float32"]
    with torch.autocast(device, torch.bfloat16):
        assert tolerance(module, x) == BFLOAT16


def test_check_holds_the_cpu_fallback_to_float32(monkeypatch):
    def slightly_off(x, state, w):
        return lstm.equations(x * (1.0003 if x.dtype == torch.float32 else 1), state, w)

    module = make("lstm", 20, device="cpu")
    x, lengths = sequence(module, 4, 3), torch.tensor([4, 2, 3])
    check(module, "tf32", x, lengths=lengths)
    monkeypatch.setattr(lstm.LSTM, "equations", slightly_off)
    got, want = evaluate(module, x, lengths=lengths), evaluate_in_float64(module, x, lengths=lengths)
    assert not faults(got, want, TOLERANCES["tf32"])
    with pytest.raises(AssertionError, match="limit 2e-05"):
        check(module, "tf32", x, lengths=lengths)


def test_data_is_drawn_on_the_cpu_whatever_the_device():
    def generator_after(device):
        """Drawing on the meta device would leave the CPU's generator where it was."""
        workload = Workload("", "LSTM", steps=3, batch=2, input=4, hidden=5, sequences="reset")
        for draw in (workload.stock_module, workload.inputs):
            draw(torch.device(device))
            yield torch.rand(()).item()
        randn(make("peephole", 8, device=device), 3)
        yield torch.rand(()).item()

    assert list(generator_after("meta")) == list(generator_after("cpu"))
    assert upstream_gradients([torch.empty(3, device="meta")])[0].is_meta  # which has no generator of its own
