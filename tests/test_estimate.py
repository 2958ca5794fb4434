"""The estimate of a row's time, and the rows that only the streamed kernels can run."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from support import DEVICE, ON_GPU

from bench import estimate, rows
from bench.costs import products, time_loops, traffic, work
from bench.costs.work import Matmul
from bench.floors import floor_milliseconds
from bench.loop_model import estimate as modelled
from lstm_triton.measure.comparison import IN_GRAPH, compare
from lstm_triton.measure.contenders import OURS, OURS_KERNELS, TORCH
from lstm_triton.measure.workload import Workload

dry = pytest.mark.skipif(ON_GPU, reason="a process with a GPU compiles for that one")
NARROW = Workload("forecasting", "LSTM", steps=48, batch=4, input=5, hidden=20)
FEATURES = {each.name: each for each in rows.read(rows.FEATURES)}


@pytest.fixture(autouse=True)
def few_host_calls(monkeypatch):
    monkeypatch.setattr(work, "HOST_CALLS", 2)


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs it on one small row, with an empty folder of results."""
    monkeypatch.setattr(rows, "chosen", lambda names: [NARROW])
    monkeypatch.setattr(estimate, "RESULTS", tmp_path / "results")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["estimate", *map(str, arguments)])
        estimate.main()
        return capsys.readouterr().out

    return run


def test_cublas_is_bound_by_arithmetic_or_by_bytes():
    assert products.on_cublas(Matmul(10_000, 10_000, 1200, 4)) == pytest.approx(4 + 1000)
    assert products.on_cublas(Matmul(10_000, 10_000, 3250, 2)) == pytest.approx(4 + 1000)
    assert products.on_cublas(Matmul(10_000, 10_000, 600, 4, aligned=False)) == pytest.approx(25 + 1000)
    assert products.on_cublas(Matmul(70_000_000, 1, 1, 2)) == pytest.approx(4 + 100)


@dry
def test_a_large_call_adds_up_from_what_it_launches(monkeypatch):
    monkeypatch.setattr("lstm_triton.kernels.plan.wavefront_plan", lambda *arguments: None)
    recorded = work.record(replace(NARROW, steps=2000, layers=2))
    row, loops = estimate.estimate_row(recorded), [each for each in recorded.launches if "resident" in each.kernel.name]
    assert row.cycles == [modelled(each.kernel).cycles for each in (loops[0], loops[-1])]
    assert row.loops == pytest.approx(8 * len(loops) + 1.1 * 2 * 2000 * row.turns * sum(row.cycles) / 1755)
    operations = sum(2 * each.height * each.depth * each.width for each in recorded.matmuls)
    assert operations == pytest.approx(2 * 8000 * 80 * (3 * 5 + 3 * 20 + 2 * 20), rel=1e-3)
    assert row.products > 4 * len(recorded.matmuls) and row.bound == "loops"

    # Projected, twice; y; what is saved, twice; dy; the gates' gradients, four times; y again.
    assert row.bytes_of_unit == 2 * 16 + 4 + 2 * 14 + 4 + 4 * 16 + 4
    assert sum(traffic.of_row(recorded.signature._replace(differentiable=False))) == 20 * (2 * 16 + 4)
    crowded = recorded._replace(rows=10**10)
    assert time_loops.microseconds(loops[0], crowded) == pytest.approx(8 + 10**10 * 20 * (16 + 4 + 14) / 2.8e6)


@dry
def test_two_layers_side_by_side_take_little_longer_than_one():
    one, two = (work.record(replace(NARROW, steps=100, layers=layers)) for layers in (1, 2))
    alone, together = (estimate.estimate_row(each).loops for each in (one, two))
    assert two.plan.layers == 2 and alone < together < 1.3 * alone
    assert sum("the relay" in part for part in estimate.trace(two)) == 2


@dry
def test_our_own_products_wait_for_their_longest_tile_and_for_free_sms():
    kernel = work.record(NARROW).launches[0].kernel

    def microseconds(tiles, turns):
        return products.of_tiles(kernel, [products.Job(tiles, turns)], 0)

    assert microseconds(1, 1000) == microseconds(132, 1000) < microseconds(4 * 132, 1000)
    assert microseconds(1, 2000) == pytest.approx(2 * microseconds(1, 1000), rel=0.01)
    assert microseconds(80 * 132, 10) == pytest.approx(2 * microseconds(40 * 132, 10))


@dry
def test_a_streamed_step_pays_for_its_barriers_and_its_weights():
    recorded = work.record(Workload("wide", "LSTM", steps=3, batch=4, input=5, hidden=1100, dtype="float16"))
    row = estimate.estimate_row(recorded)
    weights_of_sm = 4 * 1100 * 1100 * 2 / 132
    assert row.path == "streamed" and min(row.cycles) > 1.2 * 1755 + weights_of_sm / 37


@dry
def test_an_earlier_run_is_compared(command, tmp_path):
    file = tmp_path / "earlier.json"
    assert command("--output", file).startswith("ESTIMATES")
    table = json.loads(file.read_text())
    for part in ("loops", "products"):
        table["estimates"]["forecasting"][part] *= 4
    file.write_text(json.dumps(table))
    assert "earlier estimate, geometric mean of 1 headline rows: 0.25" in command("--against", file)
    file.write_text("[]")
    with pytest.raises(SystemExit, match="cannot compare with"):
        command("--against", file)


@dry
def test_the_error_is_shown_beside_a_measurement(command):
    estimated = estimate.estimate_row(work.record(NARROW))
    gpu, same = estimated.gpu, f"resident (...): {estimated.reason}\n  grid"
    estimate.RESULTS.mkdir()
    for name, path, times in [("a", same, 2), ("b", "aten (...)", 4), ("c", "resident (...): another plan", 4)]:
        timings = {OURS: {"median": 1000}, OURS + IN_GRAPH: {"median": times * gpu / 1000}}
        row = {
            "workload": {"name": "forecasting"},
            "path": path,
            "training": timings,
            "inference": timings,
            "wrong": {},
        }
        results = {"gpu": f"made-up {name}", "commit": "0123456789", "rows": [row, {"failure": "no room"}]}
        (estimate.RESULTS / f"{name}.json").write_text(json.dumps(results))
    out = command()
    assert "error on made-up a at 0123456" in out and f"-50% of {2 * gpu:.0f}" in out
    assert out.count("%") == 1, "cuDNN's time, or another plan's, says nothing about the estimate"


@dry
def test_the_trace_shows_both_passes(command):
    out = command("--trace", "forecasting")
    assert out.count("cycles a turn") == 2 and "resident_backward" in out and "barrier" in out


def test_the_streamed_rows_are_read(tmp_path):
    assert FEATURES["elmo"] == Workload("elmo", "LSTM", 20, 128, 512, 4096, projection=512)
    assert FEATURES["exact"].exact and FEATURES["textbook_gru"].textbook and not FEATURES["gru"].textbook
    (marked := tmp_path / "table.csv").write_text(rows.FEATURES.read_text(), encoding="utf-8-sig")
    assert rows.read(marked) == list(FEATURES.values())
    small = replace(rows.shrunk(FEATURES["speech"]), layers=2, bidirectional=True)
    weights = sum(each.numel() for each in small.stock_module(torch.device("cpu")).parameters() if each.dim() == 2)
    assert small.weight_count == weights
    ceilings = {"bytes_per_second": 1e3, "operations_per_second": 1e30}
    assert floor_milliseconds(small, ceilings) == pytest.approx(2 * 4 * (2 * 3 * (8 + 2 * 16) + weights))


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("name, auto_takes", [("speech", "streamed"), ("exact", "aten"), ("textbook_gru", "streamed")])
def test_the_streamed_kernels_are_timed_whatever_auto_takes(name, auto_takes, auto, launches):
    small = rows.shrunk(FEATURES[name])
    result = compare(replace(small, hidden=20, projection=min(small.projection, 7)), torch.device(DEVICE), rounds=2)
    assert result.path.startswith(auto_takes) and not result.wrong and "streamed_backward" in launches
    assert (OURS_KERNELS in result.training) == (OURS_KERNELS in result.inference) == (auto_takes == "aten")
    assert (result.baseline == TORCH) == (name != "textbook_gru")
