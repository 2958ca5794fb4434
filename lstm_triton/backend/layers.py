"""Running a stack as a call for each layer, with plain PyTorch between them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Result, Trace
from ..torch_internals import any_autocast_enabled


def without_autocast(call: Call) -> AbstractContextManager[Any]:
    """The signature has settled every type, and autocast would choose again."""
    if not any_autocast_enabled() or call.x.is_meta:
        return nullcontext()
    return torch.autocast(call.signature.device.type, enabled=False)


def layer_by_layer(run_layer: Callable[[Call], Result], call: Call, masks: Sequence[Tensor] = ()) -> Result:
    """`run_layer` gets time-major calls of one layer. `masks` repeat an earlier call's dropout."""
    s, size = call.signature, len(call.weights) // call.signature.layers
    x: Any = call.x.transpose(0, 1) if s.batch_first else call.x
    initial = [(each,) if s.layers == 1 else each.split(s.directions) for each in call.states]
    finals = []
    traces: list[Trace] = []
    for index in range(s.layers):
        if index and call.dropout:
            x = x * masks[index - 1] * call.dropout_scale if masks else torch.nn.functional.dropout(x, call.dropout)
        states, weights = [each[index] for each in initial], call.weights[index * size : (index + 1) * size]
        result = run_layer(call._replace(signature=s.of_layer(index), x=x, states=states, weights=weights, dropout=0.0))
        x = result.y
        finals.append(result.states)
        traces += result.traces
    final = finals[0] if s.layers == 1 else [torch.cat(each) for each in zip(*finals, strict=True)]
    return Result(x.transpose(0, 1) if s.batch_first else x, final, traces)
