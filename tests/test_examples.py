"""The examples, and the code in the documents."""

import re
from pathlib import Path

import pytest
import torch

from examples import classifier, look_inside, policy_update

ROOT = Path(__file__).parents[1]


def test_classifier_learns():
    assert classifier.main(steps=60) > 0.75


def test_reset_gives_the_gradient_of_the_loop(kernels):
    assert policy_update.main() < 2e-3


def test_gates_carry_gradients_further(tmp_path):
    reach = look_inside.main(str(tmp_path / "plot.png"))
    assert reach["RNN"][50] < 1e-6 < min(reach["GRU"][50], reach["LSTM"][50])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page", ["README.md", "docs/layers.md", "docs/sequences.md", "docs/backends.md", "docs/migrating.md"]
)
def test_the_code_in_a_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    with torch._dynamo.config.patch(allow_rnn=False):
        exec("\n".join(blocks), {})
