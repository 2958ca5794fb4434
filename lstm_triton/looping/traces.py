"""Choosing between the Python loop and the kernels, and keeping a layer's traces for as long as they hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backend import fused
from ..runtime import routing, settings
from ..torch_internals import any_autocast_enabled, is_intercepted, make_matcher
from ..tracing.recording import record
from ..tracing.values import Obstacle
from ..tracing.watch import Snapshot
from .arguments import Arguments
from .fused_cell import FusedCell

MOST_KEYS = 256
# A cell that keeps changing would spend more on traces than they save. Beyond this many, one must first prove to last.
FREE_FINGERPRINTS, CALLS_THAT_LAST = 16, 8
_SCALARS = {type(None), bool, int, float, str}


class Choice(NamedTuple):
    cell: FusedCell | None
    reason: str = ""  # why there is none
    is_expected: bool = False  # nobody would look for the kernels here, so there is no warning

    def raise_if_required(self) -> None:
        """Transforms get plain PyTorch under any backend, as they do from the built-in layers."""
        if self.reason and settings.backend == "triton" and not is_intercepted():
            raise RuntimeError(f"lstm_triton cannot use its kernels: {self.reason}")


Choices = dict[tuple[Any, ...], list[tuple[Callable[..., bool], Choice]]]


def _setting_in_the_way(state: Tensor) -> Choice | None:
    if settings.backend == "reference":
        return Choice(None, "use_backend asked for it", True)
    if settings.backend == "auto" and state.device.type != routing.GPU:
        return Choice(None, f"the tensors are on {state.device.type}", True)
    if is_intercepted():
        return Choice(None, "a transform, a tracer or a dispatch mode must see every operator", True)
    return None


def _trace(snapshot: Snapshot, cell: nn.Module, arguments: Arguments, given: Sequence[Tensor], tf32: bool) -> Choice:
    a, state = arguments, arguments.states[0]
    if obstacle := fused.device_obstacle(state.device, state.dtype, settings.backend == "auto"):
        return Choice(None, obstacle, True)
    if not state.shape[0]:
        return Choice(None, "", True)

    def step(inputs: Sequence[Tensor], states: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return a.step(
            cell, inputs, states, [next(remaining) if isinstance(each, Tensor) else each for each in a.constants]
        )

    try:
        if snapshot.obstacle:
            raise Obstacle(snapshot.obstacle)
        for each in given:
            if type(each) not in routing.PLAIN_TYPES or each.layout != torch.strided:
                raise Obstacle(f"the cell has a {type(each).__name__} with the layout {each.layout}")
        constants = [each for each in a.constants if isinstance(each, Tensor)]
        with snapshot.unchanged():
            recording = record(step, a.inputs, a.states, constants, snapshot.tensors, snapshot.labels)
        return Choice(FusedCell(recording, a, tf32))
    except Obstacle as obstacle:
        return Choice(None, str(obstacle))
    except Exception as error:  # if the fault is the cell's own, the loop raises it again
        return Choice(
            None, f"the step could not be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        )


class Traces:
    """One layer's."""

    def __init__(self) -> None:
        self.warned: set[str] = set()
        self.failure = ""  # of a kernel. Under `auto`, the compiler is then not run again
        self._latest: tuple[Snapshot, Choices] | None = None
        self._by_fingerprint: dict[Any, tuple[Choices, list[Any]]] = {}
        self._sightings = Counter[Any]()

    def _choices_for(self, snapshot: Snapshot) -> Choices | None:
        if snapshot.fingerprint not in self._by_fingerprint:
            if len(self._by_fingerprint) >= FREE_FINGERPRINTS:
                if len(self._sightings) >= MOST_KEYS:
                    self._sightings.clear()
                self._sightings[hash(snapshot.fingerprint)] += 1
                if self._sightings[hash(snapshot.fingerprint)] < CALLS_THAT_LAST:
                    return None
                del self._by_fingerprint[next(iter(self._by_fingerprint))]
            self._by_fingerprint[snapshot.fingerprint] = {}, snapshot.opaque
        return self._by_fingerprint[snapshot.fingerprint][0]

    def choose(self, cell: nn.Module, arguments: Arguments) -> tuple[Choice, list[Tensor]]:
        """Also returns the tensors that a fused cell takes."""
        a, state, latest = arguments, arguments.states[0], self._latest
        if choice := _setting_in_the_way(state):
            return choice, []
        if self.failure and settings.backend == "auto":
            return Choice(None, self.failure), []
        given, others = [*a.inputs, *a.states], []
        for each in a.constants:
            given += (each,) if isinstance(each, Tensor) else ()
            others.append(Tensor if isinstance(each, Tensor) else repr(each) if type(each) in _SCALARS else None)
        # A constant that is neither a tensor nor a scalar is watched along with the cell.
        root = (cell, [each for each in a.constants if not isinstance(each, Tensor)]) if None in others else cell
        if latest is None or latest[0].root is not root or not latest[0].is_current():
            snapshot = Snapshot(root)
            if (choices := self._choices_for(snapshot)) is None:
                return Choice(None, "the cell's Python state keeps changing: keep what changes in a tensor"), []
            latest = self._latest = snapshot, choices
        snapshot, choices = latest
        given += snapshot.tensors

        device, tf32 = state.device, settings.allows_tf32(False)
        autocast = (
            any_autocast_enabled() and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        )
        facts = (settings.backend, autocast, tf32, torch.is_grad_enabled(), torch.get_default_dtype(), device)
        layout = (a.input_kind, a.state_kind, len(a.inputs), len(a.states), state.shape[0], a.reverse)
        key = (*facts, *layout, a.sequences.lengths is None, a.sequences.reset is None, *others)
        for matches, choice in choices.get(key, ()):
            if matches(*given):
                return choice, given
        choice = _trace(snapshot, cell, a, given, tf32)
        if len(choices) >= MOST_KEYS or len(choices.get(key, ())) >= MOST_KEYS:
            choices.clear()
        free_axes = [(0,) if index < len(a.inputs) else () for index in range(len(given))]
        if not any(map(nn.parameter.is_lazy, given)):
            choices.setdefault(key, []).append((make_matcher(given, free_axes), choice))
        return choice, given
