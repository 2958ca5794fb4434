"""What the host needs to know about each cell. The formulas are in `cells.py`; this file works without Triton."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stage:
    """One recurrent matmul and the update that follows it. The matmul's operand is always the first state."""

    formulas: str  # key of `cells.FORMULAS`
    first_gate: int
    gates: int


@dataclass
class Cell:
    stages: tuple[Stage, ...]
    gate_names: tuple[str, ...]  # in the order of the weights' rows
    state_names: tuple[str, ...] = ("h",)
    scratch_states: int = 0  # values that one stage hands to the next
    peepholes: int = 0
    splits_last_gate: bool = False  # the last gate's input and recurrent parts reach the formulas separately
    gradient_reads_h: bool = False
    saturates: bool = True  # pre-activations too large for float16 do not matter, so they can be saved in it

    gates: int = field(init=False)
    slots: int = field(init=False)  # pre-activations for each hidden unit
    vectors: int = field(init=False)  # biases and peephole weights for each hidden unit
    carried: int = field(init=False)

    def __post_init__(self) -> None:
        self.gates = len(self.gate_names)
        self.slots = self.gates + self.splits_last_gate
        self.vectors = 2 * self.gates + self.peepholes
        self.carried = len(self.state_names) + self.scratch_states


CELLS = {
    "lstm": Cell((Stage("lstm", 0, 4),), ("i", "f", "g", "o"), ("h", "c")),
    "lstm_peephole": Cell((Stage("lstm", 0, 4),), ("i", "f", "g", "o"), ("h", "c"), peepholes=3),
    "gru": Cell((Stage("gru", 0, 3),), ("r", "z", "n"), splits_last_gate=True, gradient_reads_h=True),
    "gru_reset_before": Cell(
        (Stage("gru_gates", 0, 2), Stage("gru_candidate", 2, 1)),
        ("r", "z", "n"),
        scratch_states=2,
        gradient_reads_h=True,
    ),
    "rnn_tanh": Cell((Stage("rnn_tanh", 0, 1),), ("a",)),
    "rnn_relu": Cell((Stage("rnn_relu", 0, 1),), ("a",), saturates=False),
}
