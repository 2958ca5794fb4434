"""A call that a model made, as contenders that repeat it on random numbers and without dropout.

Trained weights can magnify rounding beyond any bound, and then no plan could be told from a wrong one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from .. import use_backend
from ..call import Call, Signature
from ..definitions.rnn import RELU_RNN
from ..observation import SETTINGS, SeenCall
from ..runtime import entry
from .accuracy import TOLERANCES
from .contenders import Contender

# By the name of PyTorch's operator: the layer, and the cell.
_STOCK: dict[str | None, tuple[Callable[..., nn.Module], ...]] = {
    "lstm": (nn.LSTM, nn.LSTMCell),
    "gru": (nn.GRU, nn.GRUCell),
    "rnn_tanh": (nn.RNN, nn.RNNCell),
    "rnn_relu": (partial(nn.RNN, nonlinearity="relu"), partial(nn.RNNCell, nonlinearity="relu")),
}


class Replay(nn.Module):
    """`owner` holds the weights. If it is a stock layer, they lie in the one buffer that cuDNN wants."""

    def __init__(self, owner: nn.Module, run: Callable[[Any, Any, Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self.owner, self.weights, self.run = owner, list(owner.parameters()), run

    def forward(self, x: Any, hx: Any) -> Any:
        return self.run(x, hx, self.weights)


@contextmanager
def settings_of(seen: SeenCall) -> Iterator[None]:
    """All that was in force when the call was made."""
    s = seen.call.signature
    with ExitStack() as stack:
        for (owner, name), value in zip(SETTINGS, seen.settings, strict=True):
            if (current := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, current)
                setattr(owner, name, value)
        is_mixed = s.dtype != s.state_dtype
        # The cache would hide the casts that every step of a training loop makes.
        stack.enter_context(torch.autocast(s.device.type, s.dtype if is_mixed else None, is_mixed, cache_enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(use_backend(s.backend))  # type: ignore[arg-type]
        yield


def tolerance(signature: Signature) -> float:
    precision = str(signature.dtype).removeprefix("torch.")
    if precision == "float32" and not signature.exact:
        return TOLERANCES["tf32"]
    return TOLERANCES.get(precision, TOLERANCES["float32"])


def _stock_module(signature: Signature) -> nn.Module | None:
    s = signature
    if s.cell.torch_operator not in _STOCK:
        return None
    options: dict[str, Any] = {"bias": s.bias, "device": s.device, "dtype": s.weight_dtype}
    if not s.is_cell:
        options |= {"num_layers": s.layers, "batch_first": s.batch_first, "bidirectional": s.directions == 2}
    options |= {"proj_size": s.width} if s.projected else {}
    return _STOCK[s.cell.torch_operator][s.is_cell](s.features, s.hidden, **options)


def _random_tensors(call: Call) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The input, the states and the weights."""
    s, generator = call.signature, torch.Generator(call.x.device).manual_seed(0)

    def draw(like: Tensor, bound: float = 1.0) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=s.device).uniform_(-bound, bound, generator=generator)

    x, states = draw(call.x), list(map(draw, call.states))
    weights = [draw(each, s.hidden**-0.5) for each in call.weights]
    if s.cell is RELU_RNN:  # rounding flips its gradient near zero, so all the terms of a unit get one sign
        signs = draw(weights[1][:, 0]).sign()
        weights = [(each.abs().t() * signs * s.hidden**-0.5).t().contiguous() for each in weights]
        x, states = x.abs(), [each.abs() for each in states]
    return x, states, weights


def contenders_for(seen: SeenCall) -> tuple[Contender, Contender | None]:
    """Ours, and torch.nn's if it has this cell. That gets `lengths` as packed input, and runs without any `reset`."""
    call, s = seen.call, seen.call.signature
    x, states, weights = _random_tensors(call)
    given = x if call.packing is None else call.packing._replace(data=x)
    hx = tuple(states) if len(states) > 1 else states[0] if states else None
    lengths, reset = None if s.packed else call.sequences.lengths, call.sequences.reset
    if reset is not None and s.batch_first:
        reset = reset.t().contiguous()

    def run(x: Any, hx: Any, weights: Sequence[Tensor]) -> Any:
        return entry.run(seen.options, x, hx, weights, lengths=lengths, reset=reset, trace=s.trace)

    stock = _stock_module(s)
    if stock is None:
        return Contender(Replay(nn.ParameterList(weights), run), (given, hx)), None
    stock.load_state_dict(dict(zip(stock.state_dict(), weights, strict=True)))
    for_stock = given
    if lengths is not None:
        for_stock = pack_padded_sequence(x, lengths.cpu().clamp(1, call.steps), s.batch_first, enforce_sorted=False)
    baseline = Contender(stock, (for_stock, hx))
    is_same_call = lengths is None and reset is None and not s.trace
    return Contender(Replay(stock, run), (given, hx), same_as=baseline if is_same_call else None), baseline
