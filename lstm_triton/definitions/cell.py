"""What a cell is: its gates and states, its equations in PyTorch, and its formulas for the kernels.

A formula is a plain function that Triton compiles on first use, so a definition can be imported without Triton.
It works on float32 tiles, takes its activations from `math`, and may call other functions of its own module.

    step(math, pre, peep, state)             -> new state, activated gates
    gradient(math, pre, peep, state, d_new)  -> d_pre, d_peep, d_state

`pre` holds the pre-activations with their biases, `peep` the peephole weights and `state` the state before the step.
`d_state` leaves out the path through the recurrent matmul, which the kernels add.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn.functional import linear

Value = Any  # a tile of a kernel
Values = tuple[Any, ...]
State = tuple[Tensor, ...]


class Math(Protocol):
    """Implemented in `kernels/step/activations.py`."""

    def sigmoid(self, x: Value) -> Value: ...
    def sigmoid_pair(self, x: Value) -> tuple[Value, Value]: ...
    def tanh(self, x: Value) -> Value: ...
    def tanh_slope(self, x: Value) -> Value: ...
    def keep(self, gate: Value, complement: Value, value: Value) -> Value: ...
    def where(self, condition: Value, chosen: Value, otherwise: Value) -> Value: ...


class Weights(NamedTuple):
    """One direction of one layer, in the order of `all_weights`. In a launch, the fields are addresses."""

    w_ih: Any
    w_hh: Any
    b_ih: Any = None
    b_hh: Any = None
    w_hr: Any = None
    peephole: Any = None


def recurrent_product(h: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(h if mask is None else h * mask, weight, bias)


@dataclass(frozen=True)
class Stage:
    """One recurrent matmul and the update that follows it. The matmul's operand is always the first state."""

    step: Callable[[Math, Values, Values, Values], Values]
    gradient: Callable[[Math, Values, Values, Values, Values], Values]
    gates: int


@dataclass(frozen=True)
class OnnxNode:
    operator: str
    gate_order: tuple[int, ...]  # our gates, in ONNX's order
    attributes: dict[str, int] = field(default_factory=dict)
    activations: tuple[str, ...] = ()  # of one direction, where they are not the operator's default
    peephole_order: tuple[int, ...] = ()


@dataclass(eq=False, repr=False)
class Cell:
    name: str  # stored in exported programs, so it never changes
    gate_names: tuple[str, ...]  # in the order of the weights' rows
    state_names: tuple[str, ...]  # the first is the output
    equations: Callable[..., tuple[State, State]]  # (W_ih x + b_ih, state, weights, [mask]) -> new state, gates
    stages: tuple[Stage, ...]
    scratch_states: int = 0  # values that one stage hands to the next
    output: int = 0  # the state that is the step's output, if `masked.py` has made the first one a masked copy of it
    peepholes: int = 0
    splits_last_gate: bool = False  # the last gate's input and recurrent parts reach the formulas separately
    gradient_reads_output: bool = False  # `gradient` uses the first state
    can_project: bool = False  # only W_hh reads the first state, so W_hr may narrow it
    # The pre-activations that `gradient` needs only as the argument of a sigmoid or of tanh's slope. Neither minds
    # overflow or underflow, so these are saved in float16.
    saturating_slots: tuple[int, ...] = ()
    torch_operator: str | None = None  # PyTorch's own; with "_cell" added, that of a single step
    onnx: OnnxNode | None = None
    option: str = ""  # the constructor's argument that asks for this cell, if `torch.nn` lacks it

    gates: int = field(init=False)
    slots: int = field(init=False)  # pre-activations for each hidden unit
    states: int = field(init=False)
    carried: int = field(init=False)  # states and scratch states

    def __post_init__(self) -> None:
        self.gates, self.states = len(self.gate_names), len(self.state_names)
        self.slots = self.gates + self.splits_last_gate
        self.carried = self.states + self.scratch_states

    def __repr__(self) -> str:
        return self.name
