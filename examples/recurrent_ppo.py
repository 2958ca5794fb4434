"""sb3-contrib's RecurrentPPO, with `reset` in place of its Python loop over the steps. Needs sb3-contrib."""

from typing import Any

from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import Tensor

import lstm_triton

State = tuple[Tensor, Tensor]


class ResetPolicy(RecurrentActorCriticPolicy):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        lstm_triton.convert(self)

    @staticmethod
    def _process_sequence(
        features: Tensor, lstm_states: State, episode_starts: Tensor, lstm: lstm_triton.LSTM
    ) -> tuple[Tensor, State]:
        """The rows are one sequence after another, and `episode_starts` holds 0.0 or 1.0 for each."""
        sequences = lstm_states[0].shape[1]
        x = features.reshape(sequences, -1, lstm.input_size).transpose(0, 1)
        output, state = lstm(x, lstm_states, reset=episode_starts.reshape(sequences, -1).t())
        return output.transpose(0, 1).flatten(0, 1), state


if __name__ == "__main__":
    RecurrentPPO(ResetPolicy, "CartPole-v1", verbose=1).learn(5000)
