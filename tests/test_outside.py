"""Other libraries' models on the kernels: `pip install -e ".[test,outside]" && python -m pytest -m outside`."""

import copy
import pickle

import numpy
import pytest
import torch
from support import DEVICE, ON_GPU, assert_within
from torch import nn

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate

pytestmark = [pytest.mark.outside, pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error:convert")]
TRAINER = {
    "accelerator": DEVICE,
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
WAVE = numpy.sin(numpy.arange(40, dtype="float32") / 3) + 2


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """The trainers write logs."""
    monkeypatch.chdir(tmp_path)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=5e-3, atol=2e-3)


def gradients(module):
    return torch.cat([each.grad.flatten() for each in module.parameters() if each.grad is not None])


@pytest.mark.parametrize("name", ["DeepAR", "TemporalFusionTransformer"])
def test_convert_reaches_pytorch_forecasting(name, launches):
    forecasting, pandas = pytest.importorskip("pytorch_forecasting"), pytest.importorskip("pandas")
    data = forecasting.TimeSeriesDataSet(
        pandas.DataFrame({"y": WAVE, "t": range(len(WAVE)), "series": "a"}),
        time_idx="t",
        target="y",
        group_ids=["series"],
        min_encoder_length=3,
        max_encoder_length=6,
        max_prediction_length=2,
        time_varying_unknown_reals=["y"],
        time_varying_known_reals=["t"],
    )
    stock = getattr(forecasting, name).from_dataset(data, hidden_size=20, dropout=0.0).to(DEVICE)
    batch = {key: each.to(DEVICE) for key, each in next(iter(data.to_dataloader(batch_size=4)))[0].items()}
    ours = pickle.loads(pickle.dumps(lstm_triton.convert(copy.deepcopy(stock))))
    found = [model(batch)["prediction"] for model in (stock, ours)]
    for each in found:
        each.mean().backward()
    close(found[1], found[0])
    close(gradients(ours), gradients(stock))
    assert "resident_backward" in launches and {each.path for each in lstm_triton.explain(ours, batch)} == {"resident"}
    assert list(map(type, lstm_triton.revert(ours).modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize("hook", ["plain", "removed", "offloaded"])
def test_convert_after_accelerate(hook, launches):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.LSTM(5, 20)).to(DEVICE).requires_grad_(False), torch.randn(3, 2, 5).to(DEVICE)
    want = model(x)
    if hook == "offloaded":
        accelerate.cpu_offload(model, torch.device(DEVICE))
    else:
        accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.AlignDevicesHook(DEVICE))
    if hook == "removed":
        accelerate.hooks.remove_hook_from_module(model[0])
    close(lstm_triton.convert(model)(x), want)
    assert launches == ["resident_forward"] and lstm_triton.explain(model[0], x).path == "resident"
    launches.clear()
    close(lstm_triton.revert(model)(x), want)
    assert not launches


def test_patch_reaches_darts(launches):
    darts, models = pytest.importorskip("darts"), pytest.importorskip("darts.models")

    def forecast():
        options = {"hidden_dim": 20, "training_length": 6, "n_epochs": 1, "batch_size": 16, "random_state": 0}
        model = models.RNNModel(4, "LSTM", pl_trainer_kwargs=TRAINER, **options)
        return model.fit(darts.TimeSeries.from_values(WAVE)).predict(3).values()

    want = forecast()
    with lstm_triton.patch():
        close(forecast(), want)
    assert "resident_backward" in launches


def test_patch_reaches_gluonts(launches, monkeypatch):
    gluonts, common = pytest.importorskip("gluonts.torch"), pytest.importorskip("gluonts.dataset.common")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # it reloads the checkpoint that it has just written
    data = common.ListDataset([{"start": "2020-01-01", "target": WAVE}], "D")
    options = {"hidden_size": 20, "num_layers": 1, "batch_size": 4, "num_batches_per_epoch": 2, "lags_seq": [1, 2]}
    estimator = gluonts.DeepAREstimator("D", 3, trainer_kwargs=TRAINER | {"enable_checkpointing": True}, **options)
    with lstm_triton.patch():
        (forecast,) = estimator.train(data).predict(data)
    assert launches.count("resident_backward") == 2 and numpy.isfinite(forecast.mean).all()


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_patch_reaches_keras(name, launches, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    layer, x = getattr(keras.layers, name)(20, return_sequences=True), torch.randn(2, 3, 5).to(DEVICE)
    want = layer(x)
    if not ON_GPU:  # Keras calls PyTorch's operator only on a GPU, so its loop for a CPU is replaced with that call
        rnn = pytest.importorskip("keras.src.backend.torch.rnn")
        on_gpu, arrays = getattr(rnn, f"_cudnn_{name.lower()}"), 6 if name == "LSTM" else 5
        monkeypatch.setattr(rnn, f"_fallback_{name.lower()}", lambda *args, **_: on_gpu(*args[:arrays], True, "cpu"))
    with lstm_triton.patch():
        got = layer(x)
    got.sum().backward()
    close(got, want)
    assert launches == ["resident_forward", "resident_backward"] and gradients(layer).any()


def test_opacus_still_recognises_the_layers_under_a_patch(launches):
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    model, x = nn.Sequential(nn.LSTM(5, 20)).to(DEVICE), torch.randn(3, 2, 5).to(DEVICE)
    with lstm_triton.patch():
        private = validator.fix(model).to(DEVICE)
        assert not validator.is_valid(model) and type(private[0]).__name__ == "DPLSTM"
        close(model(x), private(x))
    assert launches == ["resident_forward"]


def test_safetensors_saves_weights_that_share_a_buffer(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    model, path = lstm_triton.convert(nn.LSTM(5, 20).to(DEVICE)), tmp_path / "model.safetensors"
    if not ON_GPU:  # as cuDNN lays them out
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    assert len({each.untyped_storage().data_ptr() for each in model.parameters()}) == 1
    files.save_file({name: each.clone() for name, each in model.state_dict().items()}, path)
    (loaded := lstm_triton.LSTM(5, 20).to(DEVICE)).load_state_dict(files.load_file(path))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_reset_replaces_the_loop_of_sb3_contrib(launches):
    sb3 = pytest.importorskip("sb3_contrib")
    from examples.recurrent_ppo import RecurrentActorCriticPolicy, ResetPolicy

    class Unrolled(nn.Module):
        def __init__(self, policy, lstm):
            super().__init__()
            self.policy, self.lstm = policy, lstm

        def forward(self, features, hx):
            return self.policy._process_sequence(features, hx, starts.to(features.dtype), self.lstm)

    lstm, starts = nn.LSTM(5, 20).to(DEVICE), (torch.rand(24) < 0.3).to(DEVICE)
    features, hx = torch.randn(24, 5).to(DEVICE), torch.randn(2, 1, 3, 20).to(DEVICE)
    loop = Unrolled(RecurrentActorCriticPolicy, copy.deepcopy(lstm).double())
    got = evaluate(Unrolled(ResetPolicy, lstm_triton.convert(lstm)), features, tuple(hx))
    assert_within(got, evaluate(loop, features.double(), tuple(hx.double())), TOLERANCES["tf32"])
    assert starts.any() and launches == ["resident_forward", "resident_backward"]

    options = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 20}}
    launches.clear()
    sb3.RecurrentPPO(ResetPolicy, "CartPole-v1", device=DEVICE, seed=0, **options).learn(32)
    assert launches.count("resident_backward") == 2  # the actor's and the critic's
