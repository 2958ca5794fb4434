"""Under `auto`: the calls that go to PyTorch because it is faster, or because a kernel failed."""

import sys
import warnings

import pytest
import torch
from support import DEVICE, assert_within, make, pack, sequence, state
from torch.utils.checkpoint import checkpoint

import lstm_triton
from lstm_triton import explain, use_backend
from lstm_triton.backend import aten, fused
from lstm_triton.kernels import device as kernel_device
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, rnn_tf32

pytestmark = pytest.mark.usefixtures("auto")


def break_kernel(monkeypatch, module, name):
    def refuse(*arguments, **options):
        raise PermissionError("[Errno 13] Permission denied: '/cache'")

    monkeypatch.setattr(f"lstm_triton.kernels.{module}.{name}.warmup", refuse)
    return "Permission denied"


def break_time_loop(monkeypatch, which):
    break_kernel(monkeypatch, "resident.wavefront.roles", f"wavefront_{which}")
    return break_kernel(monkeypatch, f"resident.one_block.{which}", f"resident_{which}")


def break_launch(monkeypatch):
    from lstm_triton.kernels.triton_internals import Kernel

    def refuse(*arguments):
        raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")

    compile_kernel = Kernel.__init__
    monkeypatch.setattr(
        Kernel,
        "__init__",
        lambda self, *args, **options: compile_kernel(self, *args, **options) or vars(self).update(run=refuse),
    )
    return "too many blocks"


def break_import(monkeypatch):
    import lstm_triton.kernels

    fused._passes.cache_clear()
    monkeypatch.delattr(lstm_triton.kernels, "passes", raising=False)
    monkeypatch.setitem(sys.modules, "lstm_triton.kernels.passes", None)
    return "do not load in this Triton"


def break_cublas(monkeypatch):
    def refuse():
        raise OSError("libcublas.so: cannot open shared object file")

    monkeypatch.setattr("lstm_triton.kernels.products.launcher.most_rows_of_small_call", lambda signature: 0)
    monkeypatch.setattr("lstm_triton.kernels.products.cublas.load_library", refuse)
    return "libcublas"


FAULTS = {
    "forward": lambda patch: break_time_loop(patch, "forward"),
    "backward": lambda patch: break_time_loop(patch, "backward"),
    "gradients": lambda patch: break_kernel(patch, "products.small", "parameter_gradients"),
    "launch": break_launch,
    "import": break_import,
    "cublas": break_cublas,
}


@pytest.mark.parametrize(
    "fault, form",
    [(fault, "plain") for fault in FAULTS]
    + [(fault, form) for fault in ("forward", "backward") for form in ("packed", "compiled")],
)
def test_a_failed_kernel_falls_back_with_one_warning(fault, form, monkeypatch):
    cause, module = FAULTS[fault](monkeypatch), make("lstm", 20, num_layers=2)
    x, hx = sequence(module, 3, 2), state(module, 2)
    x = pack(module, x, torch.tensor([1, 3])) if form == "packed" else x
    torch.compiler.reset()
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if form == "compiled" else module
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(allow_rnn=True):
        warnings.simplefilter("always")
        for _ in range(2):
            assert_within(evaluate(run, x, hx), evaluate_in_float64(module, x, hx), TOLERANCES["tf32"])
    ours = [str(each.message) for each in caught if "lstm_triton" in str(each.message)]
    assert len(ours) == 1 and cause in ours[0]
    if fault not in ("backward", "gradients"):
        assert explain(module, x).path == "aten" and cause in explain(module, x).reason
    with use_backend("triton"), pytest.raises(RuntimeError, match=cause):
        evaluate(module, x)


def test_checkpointing_outlives_a_failed_backward(monkeypatch):
    module = make("gru", 5)
    x = sequence(module, 3, 2).requires_grad_()

    def gradient():
        y = x
        for _ in range(2):
            y = checkpoint(lambda z: module(z)[0], y, use_reentrant=False)
        return dict(enumerate(torch.autograd.grad(y.sum(), x)))

    with use_backend("reference"):
        want = gradient()
    FAULTS["backward"](monkeypatch)
    with pytest.warns(RuntimeWarning, match="falls back"):
        assert_within(gradient(), want, TOLERANCES["tf32"])


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_triton_raises_the_cause(fault, monkeypatch):
    cause, module = FAULTS[fault](monkeypatch), make("lstm", 20)
    with use_backend("triton"), pytest.raises(RuntimeError, match=f"resident_{fault} could not be compiled.*{cause}"):
        evaluate(module, sequence(module, 3, 2))


def test_a_backward_that_falls_back_keeps_the_masks_of_dropout(monkeypatch):
    module = make("lstm", 20, num_layers=2, dropout=0.5)
    x = sequence(module, 3, 2)
    torch.manual_seed(1)
    want = evaluate(module, x)
    fused.forget()
    FAULTS["backward"](monkeypatch)
    torch.manual_seed(1)
    with pytest.warns(RuntimeWarning, match="falls back"):
        assert_within(evaluate(module, x), want, TOLERANCES["tf32"])


@pytest.mark.parametrize("supported", [False, True])
def test_a_supported_gpu_without_triton_warns_once(supported, monkeypatch):
    def missing():
        raise ModuleNotFoundError(name="triton")

    monkeypatch.setattr(kernel_device, "active_driver", missing)
    monkeypatch.setattr(kernel_device, "_without_driver", {})
    monkeypatch.setattr(kernel_device, "is_supported_gpu", lambda device: supported)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for module in (make("lstm", 20), make("gru", 20)):
            module(sequence(module, 3, 2))
    assert ["Triton is not installed" in str(each.message) for each in caught] == [True] * supported


def test_stock_calls_that_cudnn_should_win_go_to_it(launches):
    wide, projected, narrow = make("lstm", 1100), lstm_triton.LSTM(5, 2048, proj_size=640).to(DEVICE), make("gru", 20)
    x = sequence(wide, 3, 129)
    for module in (wide, projected):
        assert explain(module, x).path == "aten" and "cuDNN" in explain(module, x).reason
        assert explain(module, x[:, :128]).path == "streamed"
    assert explain(wide, x, lengths=torch.full((129,), 2)).path == "streamed"
    assert [explain(module, x[:1]).path for module in (wide, narrow)] == ["stepwise"] * 2
    for unlike_torch_nn in (torch.autocast(DEVICE, torch.bfloat16), torch.backends.cudnn.flags(enabled=False)):
        with unlike_torch_nn:
            assert explain(wide, x).path == "streamed"
    with rnn_tf32(False):
        assert explain(narrow, x).path == "aten"
        assert_within(evaluate(narrow.eval(), x), evaluate_in_float64(narrow, x), TOLERANCES["float32"])
    assert explain(wide.half(), x[:, :2].half()).path == "aten"
    assert not launches


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_a_single_step_stays_on_the_kernels(name):
    assert (
        explain(getattr(lstm_triton, name)(5, 20, device=DEVICE), torch.zeros(2, 5, device=DEVICE)).path == "stepwise"
    )


def test_backward_in_eval_mode_asks_cudnn_for_training_without_dropout(monkeypatch):
    seen, operator = [], torch.gru
    monkeypatch.setitem(
        aten.STOCK_OPERATORS, "gru", lambda *arguments: seen.append(arguments[5:7]) or operator(*arguments)
    )
    module = make("gru", 20, num_layers=2, dropout=0.5).eval()
    with rnn_tf32(False):
        module(x := sequence(module, 3, 2))
        with torch.no_grad():
            module(x)
    assert seen == [(0.0, True), (0.0, False)]


def test_more_steps_than_cudnn_takes_stay_on_the_kernels():
    module = make("tanh", 2, features=1)
    with rnn_tf32(False):
        assert [explain(module, sequence(module, steps, 1)).path for steps in (65_535, 65_536)] == ["aten", "streamed"]
