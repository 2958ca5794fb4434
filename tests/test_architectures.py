"""What the compiler makes of the kernels for each architecture. None of it needs that GPU."""

from unittest import mock

import pytest
import torch
import triton
from support import ON_GPU, check, make, sequence, state

from bench.dry_run import dry_run, recorded_launches
from bench.loop_model import estimate
from bench.sass import resources
from lstm_triton.backend import fused
from lstm_triton.measure.accuracy import evaluate, rnn_tf32

pytestmark = pytest.mark.skipif(ON_GPU, reason="a process with a GPU compiles for that one")


@pytest.fixture
def architecture(request, kernels, simulator):
    import ptxsim

    yield ptxsim.install(request.param)
    triton.runtime.driver.set_active(simulator)


def compiled(kind, hidden, batch, precision="tf32", steps=2, extras=None, **options):
    """The time loops, forward and backward, for the active driver's architecture."""
    with mock.patch("lstm_triton.kernels.products.launcher.Kernel"):  # the products take as long again to compile
        found = everything_compiled(kind, hidden, batch, precision, steps, extras, **options)
    fused.forget()
    return found


def everything_compiled(kind, hidden, batch, precision="tf32", steps=2, extras=None, **options):
    module = make(kind, hidden, precision, **options)
    with dry_run(triton.runtime.driver.active.arch), recorded_launches() as launched, rnn_tf32(precision == "tf32"):
        evaluate(module, sequence(module, steps, batch), state(module, batch), **extras or {})
    return list(dict.fromkeys(launched))


@pytest.mark.parametrize("architecture", [80, 86, 89, 100, 120], indirect=True)
@pytest.mark.parametrize(
    "kind, precision, hidden", [("lstm", "tf32", 100), ("gru", "bfloat16", 260), ("lstm", "float32", 20)]
)
def test_right_on_other_architectures(architecture, kind, precision, hidden):
    module = make(kind, hidden, precision)
    check(module, precision, sequence(module, 3, 3), state(module, 3), lengths=torch.tensor([3, 1, 2]))


@pytest.mark.parametrize("architecture", [80, 120], indirect=True)
def test_a_wavefront_is_right_on_other_architectures(architecture):
    module = make("lstm", 20, num_layers=2)
    check(module, "tf32", sequence(module, 3, 3))


@pytest.mark.parametrize("architecture", [86], indirect=True)
@pytest.mark.parametrize("hidden, batch, steps", [(128, 2000, 2), (1024, 8, 2), (1100, 8, 2), (1100, 300, 1)])
def test_the_largest_plans_fit_the_smallest_shared_memory(architecture, hidden, batch, steps):
    limit = architecture.get_device_properties(0)["max_shared_mem"]
    assert (
        0 < max(kernel.metadata.shared for kernel in everything_compiled("lstm", hidden, batch, steps=steps)) <= limit
    )


@pytest.mark.parametrize("architecture", [90, 100], indirect=True)
@pytest.mark.parametrize("steps", [1, 2])
def test_no_kernel_has_an_asynchronous_matrix_instruction(architecture, steps):
    """Triton can overwrite their operands in flight, and the simulator could not show it."""
    kernels = everything_compiled("lstm", 2048, 128, "float16", steps)
    assert all("mma.sync" in each.asm["ptx"] for each in kernels) and len(kernels) == 3 + (steps > 1)
    assert not any(name in each.asm["ptx"] for each in kernels for name in ("wgmma", "tcgen05"))


@pytest.mark.parametrize("architecture", [90], indirect=True)
@pytest.mark.parametrize(
    "kind, hidden, batch, precision",
    [
        ("lstm", 128, 2000, "tf32"),
        ("lstm", 127, 2000, "float16"),
        ("lstm", 128, 500, "tf32"),
        ("gru", 128, 2000, "tf32"),
        ("lstm", 64, 4000, "tf32"),
        ("lstm", 192, 500, "tf32"),
        ("lstm", 255, 500, "tf32"),
        ("lstm", 500, 1, "float16"),
        ("lstm", 512, 64, "tf32"),
        ("lstm", 650, 20, "tf32"),
        ("lstm", 1024, 100, "tf32"),
        ("lstm", 1024, 64, "float16"),
        ("peephole", 128, 2000, "tf32"),
        ("gru", 384, 500, "tf32"),
        ("gru", 768, 100, "bfloat16"),
        ("tanh", 1024, 100, "tf32"),
    ],
)
def test_no_spills_on_hopper(architecture, kind, hidden, batch, precision):
    forward, backward = map(resources, compiled(kind, hidden, batch, precision))
    assert forward.spilled_bytes == backward.spilled_bytes == 0
    assert forward.mix["HMMA"] == backward.mix["HMMA"] > 0


@pytest.mark.parametrize("architecture", [90], indirect=True)
@pytest.mark.parametrize("hidden", [128, 512])
def test_no_wavefront_spills(architecture, hidden):
    kernels = compiled("lstm", hidden, 8, num_layers=2)
    assert [(each.name[:9], resources(each).spilled_bytes) for each in kernels] == [("wavefront", 0)] * 2


@pytest.mark.parametrize("architecture", [90], indirect=True)
@pytest.mark.parametrize("hidden, batch, precision, steps", [(1150, 80, "tf32", 2), (256, 32, "float32", 1)])
def test_no_streamed_kernel_spills(architecture, hidden, batch, precision, steps):
    kernels = everything_compiled("lstm", hidden, batch, precision, steps)
    assert {resources(each).spilled_bytes for each in kernels} == {0}


@pytest.mark.parametrize("architecture", [90], indirect=True)
def test_an_unaligned_streamed_layer_only_copies_whole_vectors_and_multiplies(architecture):
    for loop in (resources(each) for each in compiled("lstm", 1150, 80)):
        copies = [text for text in loop.loop if text.startswith("LDGSTS")]
        assert copies and all(".128" in text for text in copies)
        assert loop.mix["HMMA"] == 16 and not loop.mix["LDG"] and not loop.mix["FFMA"]


@pytest.mark.parametrize("architecture", [90], indirect=True)
def test_options_that_are_off_cost_nothing(architecture):
    """The plain loop holds exactly the memory traffic, activations and barriers that the equations need."""
    forward, backward = (resources(kernel).mix for kernel in compiled("lstm", 128, 2000))
    assert [forward[name] for name in ("LDG", "STG", "MUFU", "BAR", "FSEL")] == [8, 12, 32, 1, 0]
    assert [backward[name] for name in ("LDG", "STG", "MUFU", "BAR", "SEL")] == [6, 4, 48, 1, 0]
    extras = {"reset": torch.zeros(2, 2000, dtype=torch.bool), "trace": True}
    assert resources(compiled("lstm", 128, 2000, extras=extras)[0]).mix["STG"] == 24


@pytest.mark.parametrize("architecture", [90], indirect=True)
@pytest.mark.parametrize(
    "kind, hidden, batch, precision, most_cycles",
    [
        ("lstm", 128, 32, "tf32", (880, 1200)),  # 800 but for the scaling of h, which is in series with the product
        ("lstm", 128, 32, "float16", (800, 1200)),
        ("lstm", 95, 32, "tf32", (800, 1200)),
        ("lstm", 40, 32, "bfloat16", (800, 1200)),
        ("gru", 128, 32, "tf32", (800, 1200)),
        ("gru", 128, 32, "bfloat16", (800, 1200)),
    ],
)
def test_a_step_in_one_block_is_short_by_the_model(architecture, kind, hidden, batch, precision, most_cycles):
    for kernel, limit in zip(compiled(kind, hidden, batch, precision), most_cycles, strict=True):
        found = estimate(kernel)
        assert resources(kernel).mix["BAR"] == 1 and found.cycles <= limit, f"{found}\n{found.trace(12)}"
