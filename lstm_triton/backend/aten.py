"""PyTorch's own recurrent operators, which on a GPU are cuDNN's."""

from collections.abc import Sequence

from torch import Tensor

from ..call import Call, Result, Signature
from ..torch_internals import STOCK_OPERATORS
from .layers import without_autocast

NAME = "aten"
MOST_CUDNN_STEPS = 65_535


def obstacle(signature: Signature) -> str | None:
    s = signature
    if s.cell.torch_operator is None or s.reset or s.trace or (s.ragged and not s.packed):
        return "PyTorch has no operator for this call"
    if s.very_long and s.device.type == "cuda":
        return f"cuDNN takes at most {MOST_CUDNN_STEPS:,} steps"
    return None


def _reordered(states: Sequence[Tensor], order: Tensor | None) -> Sequence[Tensor]:
    return states if order is None else [each.index_select(1, order) for each in states]


def _run_operator(call: Call, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> Result:
    s, packing = call.signature, call.packing
    if s.is_cell:
        found = STOCK_OPERATORS[f"{s.cell.torch_operator}_cell"](x, states if len(states) > 1 else states[0], *weights)
        return Result(None, found if len(states) > 1 else (found,))
    if packing is not None and call.states:
        states = _reordered(states, packing.sorted_indices)
    training = call.training or s.differentiable  # cuDNN has no backward otherwise
    options = (weights, s.bias, s.layers, call.dropout, training, s.directions == 2)
    operator = STOCK_OPERATORS[str(s.cell.torch_operator)]
    hx = states if len(states) > 1 else states[0]
    if packing is None:
        y, *final = operator(x, hx, *options, s.batch_first)
        return Result(y, final)
    y, *final = operator(x, packing.batch_sizes, hx, *options)
    return Result(y, _reordered(final, packing.unsorted_indices))


def run(call: Call) -> Result:
    """Under autocast it runs in float32: the operator has one type for everything, and would round the states."""
    if call.signature.state_dtype == call.signature.dtype:
        return _run_operator(call, call.x, call.states_or_zeros(), call.weights)
    with without_autocast(call):
        result = _run_operator(call, call.x.float(), call.states_or_zeros(), [each.float() for each in call.weights])
    return result if result.y is None else result._replace(y=result.y.to(call.signature.dtype))
