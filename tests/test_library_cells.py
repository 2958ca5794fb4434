"""Other projects' cells, unchanged. They need the `outside` extra."""

import pytest
import torch
from user_cells import BATCH, FEATURES, HIDDEN, STEPS, Cell, check, inputs, layer_of

pytestmark = pytest.mark.outside


def test_torchaudio_layer_norm_lstm(kernels):
    """Its loop is inside the module, which is given one step."""
    lstm = pytest.importorskip("torchaudio.models.rnnt")._CustomLSTM(FEATURES, HIDDEN, layer_norm=True)
    layer, (x, state) = layer_of(Cell(lambda m, x, state: m.lstm(x[None], state)[1], lstm=lstm)), inputs(2)
    got = check(layer, "tf32", x, list(state), path="resident")
    torch.testing.assert_close(got["result[0]"], lstm(x, state)[0], atol=1e-2, rtol=0)


def test_neuralhydrology_lstm(kernels):
    def step(m, x, state):
        found = m.lstm(x, *state)
        return found["h_n"], found["c_n"]

    lstm = pytest.importorskip("neuralhydrology.modelzoo.customlstm")._LSTMCell(FEATURES, HIDDEN, 3.0)
    check(layer_of(Cell(step, lstm=lstm)), "tf32", *inputs(2), path="resident")


@pytest.mark.parametrize("name, states", [("LSTMCell", 2), ("GRUCell", 1)])
def test_torchrl(name, states, kernels):
    cell = getattr(pytest.importorskip("torchrl.modules"), name)(FEATURES, HIDDEN)
    check(layer_of(cell), "tf32", *inputs(states), reset=torch.rand(STEPS, BATCH) < 0.3, path="resident")
