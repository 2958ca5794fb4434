"""Plot the gates of untrained layers, and how far back in time their gradients reach."""

import sys

import torch
from matplotlib.figure import Figure
from torch import Tensor

import lstm_triton

STEPS, HIDDEN = 100, 64


def inspect(layer: torch.nn.RNNBase) -> tuple[dict[str, Tensor], Tensor]:
    """The trace, and the size of the last output's gradient at each distance back."""
    x = torch.randn(STEPS, 16, layer.input_size, device=next(layer.parameters()).device, requires_grad=True)
    output, _, trace = layer(x, trace=True)
    (gradient,) = torch.autograd.grad(output[-1].sum(), x)
    return trace, gradient.double().norm(dim=2).mean(1).flip(0).cpu()


def main(path: str = "look_inside.png") -> dict[str, Tensor]:
    torch.manual_seed(0)
    layers = {name: getattr(lstm_triton, name)(8, HIDDEN) for name in ("RNN", "GRU", "LSTM")}
    for gated in (layers["GRU"], layers["LSTM"]):
        gated.bias_ih_l0.data[HIDDEN : 2 * HIDDEN] = 3  # z and f, which keep the state, start open
    figure, reach = Figure((13, 3.2), layout="constrained"), {}
    *gate_axes, gradient_axes = figure.subplots(1, 4)
    for axes, (name, layer) in zip(gate_axes, layers.items(), strict=True):
        trace, reach[name] = inspect(layer.to("cuda" if torch.cuda.is_available() else "cpu"))
        for gate in sorted(trace.keys() - {"h", "c"}):
            axes.plot(trace[gate][0, :, 0, 0].cpu(), label=gate, linewidth=1)
        axes.set(title=f"{name}: one unit", xlabel="step")
        axes.legend(loc="lower right", ncols=4, fontsize=8)
        gradient_axes.semilogy(reach[name], label=name)
    gradient_axes.set(title="gradient of the last output", xlabel="steps back")
    gradient_axes.legend()
    figure.savefig(path, dpi=90)
    return reach


if __name__ == "__main__":
    main(*sys.argv[1:2])
