"""Sending calls of PyTorch's own recurrent operators to this package, for layers that nobody can convert."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import Lock
from typing import Any, NoReturn

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .cell_modules import cell_weights
from .definitions import CELLS
from .definitions.cell import Cell
from .runtime import entry
from .runtime.signatures import make_options
from .torch_internals import STOCK_OPERATORS, replace_operators, restore_operators

# The three functions below take the operators' own arguments, under the operators' own names.


def _padded(
    cell: Cell,
    input: Any,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    directions = 2 if bidirectional else 1
    count = 4 if has_biases else 2
    if cell.can_project and len(params) == (count + 1) * num_layers * directions:
        count += 1
    if not params or len(params) != count * num_layers * directions:
        raise RuntimeError(f"got {len(params)} weights for {num_layers * directions} layers and directions of {count}")
    output, state = entry.run(
        make_options(cell, directions, count, batch_first, False), input, hx, params, train, dropout
    )
    return (output, *state) if cell.states > 1 else (output, state)


def _packed(cell: Cell, data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    kwargs["batch_first"] = False
    output, *states = _padded(cell, PackedSequence(data, batch_sizes), *args, **kwargs)
    return output.data, *states


def _step(
    cell: Cell,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    weights = cell_weights(w_ih, w_hh, b_ih, b_hh)
    return entry.run(make_options(cell, 1, len(weights), False, True), input, hx, weights)


def _sequence(cell: Cell, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The operator has two overloads. The second argument of one is the state, and of the other the batch sizes."""
    second = args[1] if len(args) > 1 else kwargs.get("batch_sizes")
    is_packed = isinstance(second, Tensor) and second.dim() == 1
    return (_packed if is_packed else _padded)(cell, *args, **kwargs)


def _stand_in(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    stock = STOCK_OPERATORS[name]

    def operator(*args: Any, **kwargs: Any) -> Any:
        # Someone may have kept this function beyond the patch. A proxy of torch.fx must see PyTorch's operator.
        if _open_patches and (not args or isinstance(args[0], Tensor)):
            return ours(*args, **kwargs)
        return stock(*args, **kwargs)

    operator.__name__ = operator.__qualname__ = name
    return operator


_STAND_INS = {
    cell.torch_operator + suffix: _stand_in(cell.torch_operator + suffix, partial(function, cell))
    for cell in CELLS.values()
    if cell.torch_operator
    for suffix, function in (("", _sequence), ("_cell", _step))
}
_open_patches: list["_Patch"] = []  # those of several threads need not end in the reverse of their order
_lock = Lock()


class _Patch(AbstractContextManager[None]):
    def __call__(self, function: object) -> NoReturn:
        self.__exit__()
        raise TypeError("patch() takes effect at once, so it cannot decorate a function: use `with patch():` inside it")

    def __enter__(self) -> None:
        with _lock:
            if not _open_patches:
                replace_operators(_STAND_INS)
            if self not in _open_patches:
                _open_patches.append(self)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if _open_patches == [self]:
                restore_operators()
            if self in _open_patches:
                _open_patches.remove(self)


def patch() -> AbstractContextManager[None]:
    """Run `torch.nn`'s recurrent layers and cells as ours would run, in every thread, and change no class.

    It replaces `lstm`, `gru`, `rnn_tanh`, `rnn_relu` and their `_cell` forms, in `torch` and in `torch._VF`.
    As a call it lasts until `unpatch()`, and in a `with` statement until the block ends.
    """
    opened = _Patch()
    opened.__enter__()
    return opened


def unpatch() -> None:
    """End every `patch()`. Without one, do nothing."""
    for each in list(_open_patches):
        each.__exit__()


@contextmanager
def suspended() -> Iterator[None]:
    """For timing `torch.nn` itself."""
    found = list(_open_patches)
    unpatch()
    try:
        yield
    finally:
        for each in found:
            each.__enter__()
