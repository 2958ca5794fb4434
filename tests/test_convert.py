import copy
import pickle
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import pytest
import torch
from support import DEVICE, assert_within
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate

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


class Doubling(ABC, nn.RNNBase):
    """A mixin, as in pytorch-forecasting."""

    @abstractmethod
    def factor(self): ...

    def forward(self, x, hx=None):
        output, state = super().forward(x, hx=hx)
        return self.factor() * output, state


class Mine(Doubling, nn.LSTM):
    def factor(self):
        return 2


class OnlyInitialises(nn.GRU):
    def reset_parameters(self):
        for each in self.parameters():
            nn.init.normal_(each, std=0.1)


class MyCell(nn.LSTMCell):
    def forward(self, x):
        return super().forward(x[0])[::-1]


def reloaded(module):
    return pickle.loads(pickle.dumps(module))


def test_a_subclass_runs_on_the_kernels(launches):
    stock, x = Mine(5, 20).to(DEVICE), torch.randn(3, 2, 5).to(DEVICE)
    want = evaluate(copy.deepcopy(stock).double(), x.double())
    assert not launches
    assert_within(evaluate(lstm_triton.convert(stock), x), want, TOLERANCES["tf32"])
    assert launches == ["resident_forward", "resident_backward"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("own, ours", [(Mine, "LSTM"), (OnlyInitialises, "GRU"), (MyCell, "LSTMCell")])
@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, reloaded], ids=["same", "copy", "pickle"])
def test_a_subclass_keeps_its_class_and_reverts_to_it(own, ours, duplicate):
    module, x = own(4, 4), torch.randn(3, 2, 4)
    want, text = module(x), repr(module)
    module = duplicate(lstm_triton.convert(lstm_triton.convert(module)))
    assert isinstance(module, own) and isinstance(module, getattr(lstm_triton, ours)) and repr(module) == text
    torch.testing.assert_close(module(x), want)
    assert type(lstm_triton.revert(module)) is own
    torch.testing.assert_close(module(x), want)


def test_a_parametrized_subclass():
    module, x = parametrizations.weight_norm(Mine(4, 4), "weight_hh_l0"), torch.randn(3, 4)
    want = module(x)
    torch.testing.assert_close(lstm_triton.convert(module)(x), want)
    assert isinstance(module, lstm_triton.LSTM)
    parametrize.remove_parametrizations(lstm_triton.revert(module), "weight_hh_l0")
    assert type(module) is Mine


def test_graphs_of_a_subclass_are_right_or_refused():
    module, x = lstm_triton.convert(OnlyInitialises(4, 4)), torch.randn(3, 2, 4)
    torch.testing.assert_close(torch.jit.script(nn.Sequential(module))(x), module(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(module))(x), module(x))
    with pytest.raises(torch.fx.proxy.TraceError, match="Mine"):
        torch.fx.symbolic_trace(nn.Sequential(lstm_triton.convert(Mine(4, 4))))


class CallsStock(nn.LSTM):
    def forward(self, x):
        return nn.LSTM.forward(self, x)


class DropsWeights(nn.LSTM):
    def forward(self, x):
        self._flat_weights = [nn.functional.dropout(each) for each in self.parameters()]
        return super().forward(x)


class DropsInHelper(nn.LSTM):
    def forward(self, x):
        def drop(index):
            self._flat_weights[index] = nn.functional.dropout(self.weight_hh_l0)

        drop(1)
        return super().forward(x)


class OverCallsStock(CallsStock):
    def forward(self, x):
        return super().forward(x)


class SuperOfType(nn.LSTM):
    def forward(self, x):
        return super(type(self), self).forward(x)


class SuperOfClass(nn.LSTM):
    def train(self, mode=True):
        return super(self.__class__, self).train(mode)


class Permutes(nn.LSTM):
    def permute_hidden(self, hx, permutation):
        return hx


class Sealed(nn.LSTM):
    def __init_subclass__(cls):
        raise ValueError("this name is already registered")


class HasCell(nn.LSTM):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self._cell = nn.Identity()


class Typed(Generic[TypeVar("T")], nn.LSTM):
    pass


def wrapped(*sizes):
    module = nn.LSTM(*sizes)
    module.forward = torch.no_grad()(module.forward)
    return module


@pytest.mark.parametrize(
    "layer, reason",
    [
        (CallsStock, "CallsStock does not call super"),
        (DropsWeights, "DropsWeights uses _flat_weights"),
        (DropsInHelper, "DropsInHelper uses _flat_weights"),
        (OverCallsStock, "OverCallsStock does not call super"),
        (SuperOfType, "SuperOfType calls super with the class of self"),
        (SuperOfClass, "SuperOfClass calls super with the class of self"),
        (Permutes, "Permutes overrides permute_hidden"),
        (Sealed, "Sealed cannot share a subclass.*already registered"),
        (HasCell, "HasCell has its own _cell"),
        (Typed, "Typed cannot share a subclass"),
        (wrapped, "LSTM has had its forward replaced"),
    ],
)
def test_what_convert_cannot_reach_is_left_alone_and_named(layer, reason):
    model = nn.ModuleDict({"encoder": layer(4, 4), "ours": lstm_triton.GRU(4, 4)})
    before = type(model["encoder"])
    with pytest.warns(UserWarning, match=f"(?s)encoder alone: {reason}.*patch") as caught:
        lstm_triton.convert(model)
    assert type(model["encoder"]) is before and len(caught) == 1 and caught[0].filename == __file__


class WeightDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(4, 4)])

    def forward(self, x):
        self.layers[0]._flat_weights[1] = self.layers[0].weight_hh_l0.tril()
        return self.layers[0](x)


def test_a_layer_whose_wrapper_sets_its_flat_weights_is_left_alone():
    model, x = nn.ModuleDict({"dropped": WeightDrop(), "plain": nn.LSTM(4, 4)}), torch.randn(3, 4)
    want = model["dropped"](x)
    with pytest.warns(UserWarning, match=r"dropped\.layers\.0 alone: LSTM is part of WeightDrop, which uses _flat"):
        lstm_triton.convert(model)
    torch.testing.assert_close(model["dropped"](x), want)
    assert type(model["plain"]) is lstm_triton.LSTM


@pytest.mark.filterwarnings("error")
def test_a_subclass_may_call_super_in_a_closure():
    class Deferred(nn.GRU):
        def __init__(self):
            super(self.__class__, self).__init__(4, 4)

        def forward(self, x):
            def run():
                return super(Deferred, self).forward(x)

            return run()

    assert isinstance(lstm_triton.convert(Deferred()), lstm_triton.GRU)


def test_convert_says_when_it_finds_nothing():
    with pytest.warns(UserWarning, match="found no LSTM.* in Linear"):
        lstm_triton.convert(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, got dict"):
        lstm_triton.convert({})


@pytest.mark.parametrize("attribute", ["_old_forward", "forward"], ids=["hooked", "hook removed"])
def test_a_forward_that_accelerate_has_bound_follows_the_class(attribute, launches):
    lstm, x = nn.LSTM(5, 20).to(DEVICE), torch.randn(3, 2, 5).to(DEVICE)
    setattr(lstm, attribute, lstm.forward)
    if attribute != "forward":
        lstm.forward = lambda *args: lstm._old_forward(*args)
    lstm_triton.convert(lstm)(x)
    lstm_triton.revert(lstm)(x)
    assert launches == ["resident_forward"]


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
