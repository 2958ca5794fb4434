"""`Recurrent` under torch.compile. The cell is traced while Dynamo waits, and a guard of ours watches it from then on.

The graph gets one operator, which dissolves into the work outside the loop, for the compiler to fuse, and the passes.
"""

from collections.abc import Sequence
from functools import reduce
from operator import index
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..call import KernelError, Sequences
from ..runtime import settings
from ..torch_internals import constant_when_compiled, guard_compiled_code, is_changed_by_compiled_code, wants_full_graph
from ..tracing.values import Obstacle, Varies
from ..tracing.watch import Snapshot
from . import autograd
from .arguments import Arguments
from .fused_cell import BY_KEY, FusedCell
from .operators import AsOperators, library
from .traces import Choice

EAGER, LOOP = "eager", "loop"  # what to do with a cell that the graph cannot hold
LAYERS: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # by id: Dynamo can pass on a number, but no module
_in_graphs: list[FusedCell] = []


def _run_cell(key: str, given: Sequence[Tensor | None], lengths: Tensor | None, reset: Tensor | None) -> list[Tensor]:
    cell = BY_KEY[key]
    for value, tensor in zip(cell.recording.given, given, strict=True):
        if (
            tensor is not None
            and value.varies == Varies.NEVER
            and (tensor.shape, tensor.dtype) != (value.shape, value.dtype)
        ):
            raise RuntimeError(f"{value.label} has changed its shape or its type since the cell was compiled")
    return autograd.run(cell, AsOperators(key), given, Sequences(lengths=lengths, reset=reset))


library.define("traced_cell(str key, Tensor?[] given, Tensor? lengths, Tensor? reset) -> Tensor[]")
library.impl("traced_cell", _run_cell, "CompositeImplicitAutograd")


def _described(tensor: Tensor, first_axis: int = 0) -> tuple[Any, ...]:
    """`index` ties the graph to a size. Only the steps may vary."""
    return tuple([index(size) for size in tensor.shape[first_axis:]]), tensor.dtype, tensor.device, tensor.requires_grad


def _stand_in(described: tuple[Any, ...], *lead: int) -> Tensor:
    shape, dtype, device, requires_grad = described
    return torch.empty((), dtype=dtype, device=device).expand(*lead, *shape).requires_grad_(requires_grad)


def _attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


def _paths(cell: FusedCell, snapshot: Snapshot) -> list[str]:
    """How the graph gets each of the cell's own tensors. Empty for one that the step does not read."""
    paths, own = [], cell.recording.given[len(cell.recording.given) - len(snapshot.tensors) :]
    for value, tensor in zip(own, snapshot.tensors, strict=True):
        found = reduce(lambda owner, name: getattr(owner, name, None), value.label.split("."), snapshot.root)
        if value in cell.origins and found is not tensor:
            raise Obstacle(f"a compiled graph can only read a tensor that is an attribute, and {value.label} is none")
        paths.append(value.label if value in cell.origins else "")
    return paths


def _watch(snapshot: Snapshot) -> None:
    found = settings.backend, settings.allows_tf32(False)
    latest = [snapshot]

    def holds() -> bool:
        if not latest[0].is_current():
            if (now := Snapshot(snapshot.root)).fingerprint != snapshot.fingerprint:
                return False
            latest[0] = now
        return (settings.backend, settings.allows_tf32(False)) == found

    guard_compiled_code(holds, "the cell of a Recurrent has changed")


@constant_when_compiled
def _trace(
    layer_id: int, inputs: Any, states: Any, constants: Any, kinds: Any, has_lengths: bool, has_reset: bool
) -> str:
    """The fused cell's key and the paths of its own tensors, or what to do instead."""
    otherwise = LOOP if wants_full_graph() else EAGER
    if (layer := LAYERS.get(layer_id)) is None or None in constants:
        return otherwise
    snapshot = Snapshot(layer.cell)
    if is_changed_by_compiled_code(snapshot.identities):
        return otherwise
    _watch(snapshot)
    arguments = Arguments(
        [_stand_in(each, 1) for each in inputs],
        list(map(_stand_in, states)),
        [_stand_in(each) if len(each) > 1 else each[0] for each in constants],
        kinds[0],
        kinds[1],
        Sequences(lengths=has_lengths or None, reset=has_reset or None),
        layer.reverse,
    )
    choice = layer._traces.choose(layer.cell, arguments)[0]
    try:
        if (cell := choice.cell) is not None and cell.passes:
            paths = _paths(cell, snapshot)
            _in_graphs.append(cell)
            return ",".join([cell.key, *paths])
    except (KernelError, Obstacle) as error:
        choice = Choice(None, str(error))
    if otherwise == LOOP:
        choice.raise_if_required()
        layer._warn_once(choice)
    return otherwise


def run(layer: Any, arguments: Arguments) -> tuple[Any, Sequence[Tensor]]:
    """Dynamo traces this."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    a, (lengths, _, _, reset) = arguments, arguments.sequences
    constants: list[Any] = []
    for each in a.constants:
        if isinstance(each, Tensor):
            constants.append(_described(each))
        elif isinstance(each, bool | int | float):
            constants.append((guard_scalar(each),))
        else:
            constants.append((each,) if each is None or isinstance(each, str) else None)
    tensors = tuple([_described(each, 1) for each in a.inputs]), tuple([_described(each) for each in a.states])
    kinds = a.input_kind, a.state_kind
    how = _trace(id(layer), *tensors, tuple(constants), kinds, lengths is not None, reset is not None)
    if how == LOOP:
        return layer._loop(a)
    if how == EAGER:
        return torch.compiler.disable(layer._run)(a)
    key, *paths = how.split(",")
    given = [*a.inputs, *a.states, *[each for each in a.constants if isinstance(each, Tensor)]]
    own = [_attribute(layer.cell, path) if path else None for path in paths]
    output, *states = torch.ops.lstm_triton.traced_cell(key, [*given, *own], lengths, reset)
    return output, states
