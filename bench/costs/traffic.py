"""Bytes through HBM, from the sizes of the real buffers.

Each buffer counts once for each time loop or product that writes or reads it, as if L2 kept nothing between them.
"""

from math import prod
from typing import NamedTuple

from lstm_triton.call import Signature
from lstm_triton.kernels.buffers import output_buffers, saved_buffers
from lstm_triton.kernels.step.arguments import Types


class Traffic(NamedTuple):
    """Bytes for one row of one layer, with both directions. The layer's input and weights are not among them."""

    forward: int  # the time loop's
    backward: int
    products: int


def of_row(signature: Signature, single_step: bool = False) -> Traffic:
    s, types = signature, Types(signature)
    units, output = s.directions * s.hidden, s.directions * s.width * s.dtype.itemsize
    projected = 0 if single_step else s.cell.gates * units * types.rows.dtype.itemsize
    saved = {name: each.row_bytes if each else 0 for name, each in saved_buffers(s)._asdict().items()}
    forward = projected + sum(each.row_bytes for each in output_buffers(s) if each) + sum(saved.values())
    if not s.differentiable:
        return Traffic(forward, 0, projected)
    d_gate, d_projection = units * types.gradients.pre.dtype.itemsize, output * s.projected
    reread = sum(saved.values()) - saved["unprojected"] - saved["operand"] * (not s.cell.gradient_reads_output)
    backward = reread + output + s.cell.slots * d_gate + d_projection
    # The gradients of x, W_ih and W_hh each read those of the gates.
    gradients = 3 * s.cell.gates * d_gate + (saved["operand"] or output) + saved["unprojected"] + d_projection
    return Traffic(forward, backward, projected + gradients)


def total(signature: Signature, rows: int, single_step: bool) -> int:
    """Backward reads the inputs and the weights again, and writes their gradients."""
    s = signature
    layers = [s.of_layer(index) for index in range(s.layers)]
    inputs = rows * s.directions * sum(each.features * each.input_dtype.itemsize for each in layers)
    weights = sum(map(prod, s.weight_shapes())) * s.weight_dtype.itemsize
    return rows * s.layers * sum(of_row(s, single_step)) + (inputs + weights) * (3 if s.differentiable else 1)
