"""What a user's type checker sees."""

from pathlib import Path

import pytest

PROGRAM = """
from typing_extensions import assert_type
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
import lstm_triton

def use(lstm: lstm_triton.LSTM, gru: lstm_triton.GRU, x: Tensor, packed: PackedSequence) -> None:
    assert_type(lstm.forward(x), tuple[Tensor, tuple[Tensor, Tensor]])
    assert_type(lstm.forward(packed), tuple[PackedSequence, tuple[Tensor, Tensor]])
    assert_type(gru.forward(x, x, trace=True), tuple[Tensor, Tensor, dict[str, Tensor]])
    assert_type(lstm_triton.functional.gru(packed, [[x, x]], bidirectional=False), tuple[PackedSequence, Tensor])
    assert_type(lstm_triton.functional.lstm_cell(x, [x, x]), tuple[Tensor, Tensor])
    lstm.forward(x, x)  # type: ignore[call-overload]
    lstm_triton.LSTM(4, hidden=4)  # type: ignore[call-arg]
"""


def test_results_are_typed_by_their_arguments(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parents[1])  # for the project's settings and mypy's cache
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report, _, status = api.run([str(program)])
    assert status == 0, report
