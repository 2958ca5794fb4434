"""The examples, and the code in the documents."""

import re
from pathlib import Path

import pytest
import torch
from support import DEVICE, check, sequence, state

from examples import classifier, look_inside, new_cell, policy_update

ROOT = Path(__file__).parents[1]


def test_classifier_learns():
    assert classifier.main(steps=60) > 0.75


def test_reset_gives_the_gradient_of_the_loop(kernels):
    assert policy_update.main() < 2e-3


def test_the_recipe_for_a_new_cell_reaches_the_kernels_and_the_compiler(launches):
    module = new_cell.UpdateGateRNN(5, 20).to(DEVICE)
    x, hx = sequence(module, 4, 3), state(module, 3)
    got = check(module, "tf32", x, hx)
    assert launches == ["resident_forward", "resident_backward"]
    with torch._dynamo.config.patch(allow_rnn=True):
        assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(x, hx)[0], got["result[0]"])


def test_gates_carry_gradients_further(tmp_path):
    reach = look_inside.main(str(tmp_path / "plot.png"))
    assert reach["RNN"][50] < 1e-6 < min(reach["GRU"][50], reach["LSTM"][50])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("layers", "sequences", "backends", "migrating", "tuning", "cells"))],
)
def test_the_code_in_a_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    with torch._dynamo.config.patch(allow_rnn=False):
        exec("\n".join(blocks), {})
