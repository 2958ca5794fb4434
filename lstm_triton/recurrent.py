"""A loop over time around any cell, fused."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .call import KernelError
from .looping import autograd, compiled
from .looping.arguments import Arguments, check_arguments, shaped
from .looping.python_loop import run_loop
from .looping.traces import Choice, Traces
from .runtime import settings
from .runtime.routing import current_tracer
from .torch_internals import is_intercepted


class Decision(NamedTuple):
    """How a call would run."""

    choice: Choice
    dtype: torch.dtype
    shape: str


class Recurrent(nn.Module):
    """Runs `cell` at every step of a sequence, with the result of this loop, in one launch for each pass:

        for t in range(len(x)):
            state = cell(x[t], state, *constants)
            output[t] = state[0]

    The cell may also return `(output, new_state)`. One that cannot be fused runs in that loop, with a warning.
    """

    def __init__(self, cell: nn.Module, batch_first: bool = False, reverse: bool = False) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"cell must be a torch.nn.Module, got {type(cell).__name__}")
        self.cell, self.batch_first, self.reverse = cell, batch_first, reverse
        self._start_untraced()

    def _start_untraced(self) -> None:
        self._traces = Traces()
        compiled.LAYERS[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_traces"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_untraced()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=True" for name in ("batch_first", "reverse") if getattr(self, name))

    def _arguments(self, x: Any, state: Any, *constants: Any, lengths: Any = None, reset: Any = None) -> Arguments:
        compiling = torch.compiler.is_compiling()
        tracer = current_tracer(compiling) if compiling or is_intercepted() else ""
        return check_arguments(x, state, constants, lengths, reset, self.batch_first, self.reverse, tracer)

    def _decide(self, *inputs: Any, **keywords: Any) -> Decision:
        arguments = self._arguments(*inputs, **keywords)
        choice, state = self._traces.choose(self.cell, arguments)[0], arguments.states[0]
        choice.raise_if_required()
        shape = f"{type(self.cell).__name__} T={len(arguments.inputs[0])} B={len(state)} H={state.shape[-1]}"
        return Decision(choice, state.dtype, shape)

    def _warn_once(self, choice: Choice) -> None:
        if not choice.is_expected and choice.reason not in self._traces.warned:
            self._traces.warned.add(choice.reason)
            message = f"lstm_triton runs {type(self.cell).__name__} in a Python loop: {choice.reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _loop(self, a: Arguments) -> tuple[Any, Sequence[Tensor]]:
        step = partial(a.step, self.cell, constants=a.constants)
        return run_loop(step, a.inputs, a.states, a.sequences, a.reverse)

    def _run(self, arguments: Arguments) -> tuple[Any, Sequence[Tensor]]:
        choice, given = self._traces.choose(self.cell, arguments)
        choice.raise_if_required()
        if choice.cell is not None:
            try:
                output, *states = autograd.run(choice.cell, choice.cell.passes, given, arguments.sequences)
                return output, states
            except KernelError as error:
                if settings.backend == "triton":
                    raise
                self._traces.failure, choice = str(error), Choice(None, str(error))
        result = self._loop(arguments)  # first, so that a fault of the cell's own comes with no warning
        self._warn_once(choice)
        return result

    def forward(
        self, x: Any, state: Any, *constants: Any, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Any, Any]:
        """Returns every step's output, and the final state.

        x: a tensor or a tuple of them, each [steps, batch, ...], or [batch, steps, ...] with `batch_first`.
        state: a tensor or a tuple of them, each [batch, hidden].
        constants: given to the cell as they are, at every step.
        lengths, reset: as for `LSTM`.
        """
        arguments = self._arguments(x, state, *constants, lengths=lengths, reset=reset)
        if torch.compiler.is_dynamo_compiling():
            is_compiled = current_tracer(True) == "compile"
            output, states = compiled.run(self, arguments) if is_compiled else self._loop(arguments)
        else:
            output, states = self._run(arguments)
        if self.batch_first:
            swap = partial(Tensor.transpose, dim0=0, dim1=1)
            output = swap(output) if isinstance(output, Tensor) else tree_map_only(Tensor, swap, output)
        return output, shaped(arguments.state_kind, states)


def is_plain_recurrent(module: object) -> TypeGuard[Recurrent]:
    """Not a subclass with a `forward` of its own, which may take other arguments."""
    return isinstance(module, Recurrent) and type(module).forward is Recurrent.forward
