"""What released versions wrote to disk still opens and computes the same, and their documented code still runs."""

from functools import cache
from pathlib import Path

import pytest
import torch
from stored.evaluation import evaluate
from torch.export.passes import move_to_device_pass

import lstm_triton

FORMAT_1 = Path(__file__).parent / "stored" / "format_1"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXACT, TF32 = 2e-5, 2e-3
PROGRAMS = {  # and the operator that each is there for
    "peephole_reset_trace": "layer_forward",
    "textbook_gru_dynamic": "layer_forward",
    "gru_without_grad": "layer_forward",
    "projected": "matmul",
    "backward": "layer_backward",
}


@cache
def stored(name):
    return torch.load(FORMAT_1 / f"{name}.pt")


def check(module, example, tolerance, device="cpu"):
    expected = example["expected"]
    differentiate = any(name.startswith("gradient") for name in expected)
    got = evaluate(module, example["inputs"], device=device, differentiate=differentiate)
    assert {name: each.shape for name, each in got.items()} == {name: each.shape for name, each in expected.items()}
    wrong = [name for name, want in expected.items() if not (got[name] - want).norm() <= tolerance * want.norm()]
    assert wrong == []


def unpickled(name):
    return torch.load(FORMAT_1 / "modules" / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", stored("state_dicts"))
def test_state_dict(name):
    saved = stored("state_dicts")[name]
    module = getattr(lstm_triton, saved["class"])(*saved["sizes"], **saved["options"])
    module.load_state_dict(saved["state_dict"])
    assert list(module.state_dict()) == list(saved["state_dict"])  # an optimizer's state goes by this order
    check(module, stored("module_examples")[name], EXACT)


@pytest.mark.parametrize("name", stored("module_examples"))
def test_pickled_module(name):
    module = unpickled(name)
    layer = module[-1] if name == "converted" else module
    assert type(layer) is getattr(lstm_triton, type(layer).__name__)
    check(module, stored("module_examples")[name], EXACT)


@pytest.mark.parametrize("name", ["called", "gru_cell"])
def test_pickled_module_on_the_kernels(name, kernels):
    check(unpickled(name).to(DEVICE), stored("module_examples")[name], TF32, DEVICE)


def program(name, place):
    loaded = torch.export.load(FORMAT_1 / "programs" / f"{name}_{place}.pt2")
    assert f"lstm_triton.{PROGRAMS[name]}" in str(loaded.graph)
    return loaded


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_exported_on_the_fallback(name):
    module = program(name, "fallback").module()
    for example in stored("program_examples")[name]:
        check(module, example, EXACT)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_exported_on_the_kernels(name, kernels):
    module = move_to_device_pass(program(name, "kernels"), DEVICE).module()
    for example in stored("program_examples")[name]:
        check(module, example, TF32, DEVICE)


@pytest.mark.parametrize("page", ["README", "backends", "layers", "migrating", "sequences"])
def test_the_code_in_a_released_page_runs(page):
    path, variables = FORMAT_1 / "pages" / f"{page}.txt", {}
    with torch._dynamo.config.patch(allow_rnn=False):  # one page sets it
        exec(compile(path.read_text(), path, "exec"), variables)
    assert variables["output"].isfinite().all()
