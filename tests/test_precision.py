"""Which precision a call runs in, what autocast keeps, and that no call changes a global setting."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from support import (
    DEVICE,
    LAYERS,
    assert_within,
    check,
    kept_bytes,
    make,
    matmul_tf32,
    randn,
    sequence,
    state,
)
from torch.utils._pytree import tree_leaves, tree_map

import lstm_triton
from lstm_triton import explain
from lstm_triton.backend.matmul import product_on_cublas
from lstm_triton.measure.accuracy import TOLERANCES, errors, evaluate, evaluate_in_float64, rnn_tf32

CELLS = ["LSTMCell", "GRUCell", "RNNCell"]


@pytest.mark.parametrize("products", ["kernels", "large_products"])
@pytest.mark.parametrize("tf32", [False, True])
def test_the_products_follow_the_rnn_setting_and_change_none(tf32, products, request, monkeypatch):
    request.getfixturevalue(products)
    module = make("projected", 20, features=40)
    x = sequence(module, 9, 3)
    want = evaluate_in_float64(module, x)
    with rnn_tf32(tf32), matmul_tf32(not tf32), monkeypatch.context() as patch:
        for name in dir(torch._C):
            if name.startswith("_set") and ("precision" in name or "tf32" in name):
                patch.setattr(torch._C, name, None)
        found = errors(evaluate(module, x), want)
    assert (found["gradient of weight_ih_l0"] > TOLERANCES["float32"]) == tf32
    assert max(found.values()) < TOLERANCES["tf32" if tf32 else "float32"]


@pytest.mark.parametrize("rows, depth, columns", [(9, 7, 5), (1, 7, 5), (9, 1, 5), (9, 7, 1), (9, 0, 5)])
def test_a_product_on_cublas_takes_any_strides(rows, depth, columns, kernels):
    def layouts(*shape):
        return [torch.randn(shape), torch.randn(shape[::-1]).t(), torch.randn(*shape, 2)[..., 0]]

    for left, right in product(layouts(rows, depth), layouts(depth, columns)):
        got = product_on_cublas(left.to(DEVICE), right.to(DEVICE), exact=True)
        torch.testing.assert_close(got.cpu(), left @ right)


@pytest.mark.parametrize("precision", ["tf32", "float32"])
def test_backward_on_another_thread(precision, large_products):
    """As CUDA's autograd runs it."""
    module = make("lstm", 20)
    x = sequence(module, 3, 2)
    with rnn_tf32(precision == "tf32"), ThreadPoolExecutor(1) as other:
        loss = module(x)[0].sum()
        got = other.submit(torch.autograd.grad, loss, module.weight_hh_l0, retain_graph=True).result(timeout=120)
    assert torch.equal(got[0], torch.autograd.grad(loss, module.weight_hh_l0)[0])


def test_float32_is_exact_without_cudnn(kernels):
    module = make("lstm", 20)
    x = sequence(module, 3, 2)
    module(x)
    with torch.backends.cudnn.flags(enabled=False):
        assert_within(evaluate(module, x), evaluate_in_float64(module, x), TOLERANCES["float32"])
        with matmul_tf32(True):  # which torch.nn follows then
            assert "TF32" in explain(module, x).precision


def test_float32_is_exact_under_nvidias_override(kernels, monkeypatch):
    module, cell = make("lstm", 20), lstm_triton.GRUCell(5, 20).to(DEVICE)
    x = sequence(module, 3, 2)
    module(x)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert_within(evaluate(module, x), evaluate_in_float64(module, x), TOLERANCES["float32"])
    with matmul_tf32(True):
        assert explain(cell, x[0]).precision == "exact float32"


@pytest.mark.parametrize("name", [*CELLS, "lstm", "peephole", "projected", "textbook_gru"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loop_under_autocast_keeps_no_copy_of_the_weights(name, dtype, device):
    module = (
        getattr(lstm_triton, name)(128, 128).to(device)
        if name in CELLS
        else make(name, 128, features=128, device=device)
    )
    x = randn(module.to(dtype), *(1, 128) if name in CELLS else (1, 1, 128))

    def loop():
        carried = None
        for _ in range(4):
            carried = module(x, carried) if name in CELLS else module(x, carried)[1]

    with torch.autocast(device, torch.bfloat16):
        kept = kept_bytes(loop, *module.parameters())
    # oneDNN, behind the CPU's LSTM, keeps a workspace of some pages for each call.
    assert kept < (4 * 128 * 128 * 2 if device == "cuda" or name != "lstm" else 4 * 4 * 128 * 128)


def with_long_memory(module):
    """A forget gate of 0.999."""
    with torch.no_grad():
        w_ih, w_hh, b_ih, b_hh = list(module.parameters())[:4]
        w_hh *= 0.01
        w_ih[20:40] = w_hh[20:40] = b_hh[20:40] = 0
        b_ih[20:40] = math.log(999)
    return module


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "lstm", "peephole", "projected", "gru", "textbook_gru"])
@torch.no_grad()
def test_steps_under_autocast_do_not_round_the_state(name, device):
    is_cell = name in CELLS
    module = with_long_memory(
        getattr(lstm_triton, name)(5, 20).to(device) if is_cell else make(name, 20, device=device)
    )
    x = randn(module, 150, *(2, 5) if is_cell else (1, 2, 5))
    first = module(x[0]) if is_cell else module(x[0])[1]
    start = tree_map(lambda each: torch.full_like(each, 1.5).bfloat16(), first)

    def feed(carried, dtype):
        for step in x.to(dtype):
            carried = module(step, carried) if is_cell else module(step, carried)[1]
        return {"state": tree_leaves(carried)[-1]}

    with torch.autocast(device, torch.bfloat16):
        got = feed(start, torch.float32)
    module.double()
    with lstm_triton.use_backend("reference"):
        want = feed(tree_map(torch.Tensor.double, start), torch.float64)
    assert got["state"].dtype == torch.float32
    assert_within(got, want, 5e-3)  # rounding the state at each step costs ten times that


@pytest.mark.parametrize("products", ["kernels", "large_products"])
@pytest.mark.parametrize("given", ["float32", "half weights", "mixed"])
def test_autocast_takes_any_mix_of_types(given, products, request):
    request.getfixturevalue(products)
    module = make("lstm", 20, "float16" if given == "half weights" else "tf32", num_layers=2, batch_first=True)
    x, (h, c) = sequence(module, 4, 3), state(module, 3)
    if given == "mixed":
        module.bias_ih_l1.data, x, h = module.bias_ih_l1.data.half(), x.bfloat16(), h.bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        got = evaluate(module, x, (h, c))
    assert_within(got, evaluate_in_float64(module, x, (h, c)), TOLERANCES["bfloat16"])


@pytest.mark.parametrize("scale", [1e-6, 1e-8, 1e-20])
@pytest.mark.parametrize(
    "kind, precision", [(kind, "tf32") for kind in LAYERS if kind != "relu"] + [("lstm", "bfloat16")]
)
def test_tiny_inputs_without_biases(kind, precision, scale, kernels):
    """Every gate's weights still get their gradient, though the pre-activations would underflow float16."""
    module = make(kind, 20, precision, bidirectional=True)
    for name, p in module.named_parameters():
        p.data *= "bias" not in name
    check(module, precision, sequence(module, 4, 3) * scale, gradient_scale=1 / scale)


@pytest.mark.parametrize("hidden", [256, 257])
def test_the_exchange_costs_no_precision(hidden, kernels):
    """An orthogonal RNN forgets no rounding error. Beyond 256 units, its blocks exchange a third chunk."""
    module = make("tanh", hidden, "bfloat16")
    with torch.no_grad():
        for p in module.parameters():
            p *= 0.02
        module.weight_hh_l0.copy_(torch.nn.init.orthogonal_(torch.empty(hidden, hidden)))
    x = sequence(module, 60, 1)
    assert max(errors(evaluate(module, x), evaluate_in_float64(module, x)).values()) < 1.3e-2


def test_the_exchange_costs_no_range(kernels):
    module = make("tanh", 512, "float16", bias=False)
    with torch.no_grad():
        module.weight_hh_l0.copy_(torch.eye(512))
    h0 = torch.zeros_like(state(module, 1), requires_grad=True)
    h_n = module(torch.zeros_like(sequence(module, 2, 1)), h0)[1]
    assert (torch.autograd.grad(h_n, h0, torch.full_like(h_n, 17000))[0] == 16992).all()


@pytest.mark.parametrize(
    "hidden, width, steps, batch, folds",
    [
        (2048, 640, 1, 1, False),
        (2048, 640, 100, 64, False),
        (512, 256, 2, 8, False),
        (1024, 32, 100, 64, False),
        (512, 256, 100, 64, True),
    ],
)
def test_a_projection_is_folded_only_where_that_pays(hidden, width, steps, batch, folds, kernels):
    module = lstm_triton.LSTM(5, hidden, proj_size=width).to(DEVICE)
    assert explain(module, sequence(module, steps, batch)).path == ("resident" if folds else "streamed")


def test_a_compiled_projection_is_folded_only_where_that_pays(launches):
    module = make("projected", 20)
    torch.compiler.reset()
    compiled = torch.compile(lstm_triton.functional.lstm, backend="aot_eager", dynamic=True, fullgraph=True)
    for steps in (2, 9, 3):
        compiled(sequence(module, steps, 3), module.all_weights)
    assert launches == ["streamed_forward", "resident_forward", "streamed_forward"]


@pytest.mark.parametrize("tf32", [False, True])
def test_an_exported_program_has_the_precision_of_the_module(tf32, launches):
    module = make("peephole", 20)
    x = sequence(module, 3, 2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32), matmul_tf32(not tf32):
        torch.export.export(module, (x,)).module()(x)
    assert launches == ["resident_forward" if tf32 else "streamed_forward"]


def test_one_projected_step_keeps_little(kernels):
    module = lstm_triton.LSTM(5, 256, proj_size=128).to(DEVICE)
    assert kept_bytes(lambda: module(sequence(module, 1, 1)), *module.parameters()) < 256 * 32
