"""Other libraries' LSTMs, if they are installed: `pip install flashrnn torchrl`."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ..convert import convert
from .contenders import Contender
from .workload import Workload

LIBRARIES = ("flashrnn", "torchrl")


class FlashLSTM(nn.Module):
    """One head, with the input projection that FlashRNN leaves to its caller. Batch first."""

    def __init__(self, stock: Any, backend: str) -> None:
        super().__init__()
        self.stock, self.backend = stock, backend

    def forward(self, x: Tensor) -> Tensor:
        from flashrnn import flashrnn

        for w_ih, w_hh, b_ih, b_hh in self.stock.all_weights:
            hidden = w_hh.shape[1]
            gates = (x @ w_ih.t()).unflatten(-1, (4, 1, hidden))
            recurrent, bias = w_hh.view(4, 1, hidden, hidden), (b_ih + b_hh).view(4, 1, hidden)
            dtype = str(x.dtype).removeprefix("torch.")
            x = flashrnn(gates, recurrent, bias, function="lstm", backend=self.backend, dtype=dtype)[0][0].flatten(-2)
        return x


class TorchRLLSTM(nn.Module):
    """Batch first."""

    def __init__(self, stock: Any, backend: str) -> None:
        from torchrl.modules import LSTMModule

        super().__init__()
        sizes = stock.input_size, stock.hidden_size, stock.num_layers
        self.module = LSTMModule(
            *sizes, in_key="x", out_key="y", recurrent_backend=backend, default_recurrent_mode=True
        )
        self.module.to(stock.weight_hh_l0).lstm.load_state_dict(stock.state_dict())

    def forward(self, x: Tensor, reset: Tensor) -> Tensor:
        from tensordict import TensorDict

        return self.module(TensorDict({"x": x, "is_init": reset[..., None]}, x.shape[:2]))["y"]


class Expected(nn.Module):
    """What a peer should compute: the outputs alone, batch first, from a zero state."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = copy.deepcopy(stock)
        self.stock.batch_first = True

    def forward(self, x: Tensor, reset: Tensor | None = None) -> Tensor:
        return (self.stock(x) if reset is None else convert(copy.copy(self.stock))(x, reset=reset))[0]


def make_peer(library: str, backend: str, workload: Workload, device: torch.device) -> Contender:
    stock, inputs = workload.stock_module(device), workload.inputs(device)
    x = inputs.padded.transpose(0, 1).contiguous()
    reset = inputs.reset.t().contiguous() & (workload.sequences == "reset")
    expected = Contender(Expected(stock), (x, reset) if workload.sequences == "reset" else (x,))
    if library == "flashrnn":
        return Contender(FlashLSTM(stock, backend), (x,), same_as=expected)
    return Contender(TorchRLLSTM(stock, backend), (x, reset), same_as=expected)


def installed_peers(workload: Workload, device: torch.device) -> dict[str, Callable[[], Contender]]:
    """Neither library has bidirectional, ragged or projected layers, and only TorchRL has resets."""
    if workload.projection or workload.exact or workload.autocast:
        return {}
    if workload.cell != "LSTM" or workload.bidirectional or workload.sequences not in ("full", "reset"):
        return {}
    offered = [("torchrl", "triton")]
    if workload.sequences == "full":
        offered += [("flashrnn", backend) for backend in ("cuda_fused", "cuda", "triton_fused")]
    return {
        f"{library}, {backend}": partial(make_peer, library, backend, workload, device)
        for library, backend in offered
        if find_spec(library)
    }
