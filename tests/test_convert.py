import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import lstm_triton

NAMES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]


def test_round_trip_keeps_everything():
    model = nn.ModuleDict({name: nn.Sequential(getattr(nn, name)(4, 4)) for name in NAMES}).eval()
    lstm, seen = model["LSTM"][0], []
    lstm.weight_ih_l0 = lstm.weight_hh_l0
    lstm.bias_hh_l0.requires_grad_(False)
    lstm.register_forward_hook(lambda module, *_: seen.append(type(module)))
    parameters, x = list(model.parameters()), torch.randn(3, 4)
    want = [each(x) for each in model.values()]
    for swap, home in ((lstm_triton.convert, lstm_triton), (lstm_triton.revert, nn)):
        assert swap(model) is model
        assert [type(each[0]) for each in model.values()] == [getattr(home, name) for name in NAMES]
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        assert not lstm.training and not lstm.bias_hh_l0.requires_grad and lstm.weight_ih_l0 is lstm.weight_hh_l0
        torch.testing.assert_close([each(x) for each in model.values()], want)
    assert seen == [nn.LSTM, lstm_triton.LSTM, nn.LSTM]


def test_an_existing_optimizer_trains_a_converted_root(device):
    lstm = nn.LSTM(5, 20, device=device)
    optimizer, before = torch.optim.SGD(lstm.parameters(), 0.1), lstm.weight_hh_l0.clone()
    assert lstm_triton.convert(lstm) is lstm and type(lstm) is lstm_triton.LSTM
    lstm(torch.randn(3, 2, 5, device=device))[0].sum().backward()
    optimizer.step()
    assert not torch.equal(lstm.weight_hh_l0, before)


def test_a_parametrization_survives_and_can_be_removed():
    lstm, x = parametrizations.weight_norm(nn.LSTM(4, 4), "weight_hh_l0"), torch.randn(3, 4)
    want = lstm(x)
    torch.testing.assert_close(lstm_triton.revert(lstm_triton.convert(lstm))(x), want)
    parametrize.remove_parametrizations(lstm_triton.convert(lstm), "weight_hh_l0")
    assert type(lstm) is lstm_triton.LSTM
    torch.testing.assert_close(lstm(x), want)


def test_a_subclass_is_left_alone_and_named():
    class Mine(nn.LSTM):
        pass

    model = nn.ModuleDict({"encoder": Mine(4, 4), "ours": lstm_triton.GRU(4, 4)})
    with pytest.warns(UserWarning, match="encoder alone: Mine") as caught:
        lstm_triton.convert(model)
    assert type(model["encoder"]) is Mine and len(caught) == 1


@pytest.mark.parametrize(
    "layer, option",
    [(lstm_triton.LSTM(4, 4, peephole=True), "peephole"), (lstm_triton.GRU(4, 4, reset_after=False), "reset_after")],
)
def test_revert_refuses_by_name_and_changes_nothing(layer, option):
    model = nn.ModuleDict({"plain": lstm_triton.LSTM(4, 4), "special": layer})
    with pytest.raises(ValueError, match=f"special.*{option}"):
        lstm_triton.revert(model)
    assert type(model["plain"]) is lstm_triton.LSTM


@pytest.mark.filterwarnings("ignore")
def test_a_reverted_model_quantizes():
    model, x = nn.Sequential(lstm_triton.LSTM(4, 8)), torch.randn(3, 2, 4)
    want = model(x)[0]
    quantized = torch.ao.quantization.quantize_dynamic(lstm_triton.revert(model), {nn.LSTM})
    assert "Quantized" in repr(quantized)
    torch.testing.assert_close(quantized(x)[0], want, atol=0.02, rtol=0)
