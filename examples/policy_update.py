"""A recurrent policy's gradient over a rollout in which episodes end: with `reset`, and with the loop it replaces."""

import torch
from torch import Tensor, nn

import lstm_triton

STEPS, ENVIRONMENTS, OBSERVATION, HIDDEN, ACTIONS = 32, 16, 12, 64, 4


def with_reset(lstm: nn.LSTM, observations: Tensor, state: tuple[Tensor, Tensor], starts: Tensor) -> Tensor:
    return lstm(observations, state, reset=starts)[0]


def with_a_loop(lstm: nn.LSTM, observations: Tensor, state: tuple[Tensor, Tensor], starts: Tensor) -> Tensor:
    outputs = []
    for observation, start in zip(observations, starts, strict=True):
        kept = ~start[:, None]
        output, state = lstm(observation[None], (state[0] * kept, state[1] * kept))
        outputs.append(output)
    return torch.cat(outputs)


def main() -> float:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        lstm, actor = lstm_triton.LSTM(OBSERVATION, HIDDEN), nn.Linear(HIDDEN, ACTIONS)
        observations, advantages = torch.randn(STEPS, ENVIRONMENTS, OBSERVATION), torch.randn(STEPS, ENVIRONMENTS)
        actions, starts = torch.randint(ACTIONS, advantages.shape), torch.rand(advantages.shape) < 0.05
        state = torch.randn(1, ENVIRONMENTS, HIDDEN), torch.randn(1, ENVIRONMENTS, HIDDEN)
    optimizer, gradients = torch.optim.Adam([*lstm.parameters(), *actor.parameters()], 3e-4), []
    for unroll in (with_a_loop, with_reset):
        policy = torch.distributions.Categorical(logits=actor(unroll(lstm, observations, state, starts)))
        optimizer.zero_grad()
        (-policy.log_prob(actions) * advantages).mean().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in lstm.parameters() if p.grad is not None]))
    optimizer.step()
    difference = ((gradients[1] - gradients[0]).norm() / gradients[0].norm()).item()
    print(f"the two gradients differ by {difference:.1e}")
    return difference


if __name__ == "__main__":
    main()
