"""A byte-level language model and its training loop."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from ..measure.timing import synchronize

EMBEDDING = 64
HELD_OUT_WINDOWS, HELD_OUT_BYTES = 512, 32_768  # the most that the held-out loss reads, whatever the file


class ByteModel(nn.Module):
    def __init__(self, layer: Callable[..., nn.Module], hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, EMBEDDING)
        self.lstm = layer(EMBEDDING, hidden, layers)
        self.head = nn.Linear(hidden, 256)

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """From [steps, batch] bytes to the logits of each next byte."""
        output, state = self.lstm(self.embedding(tokens), state)
        return self.head(output), state


class Training(NamedTuple):
    losses: list[float]
    tokens_per_second: float


def _windows(text: Tensor, length: int) -> Tensor:
    """Every run of `length` bytes with the byte after it, as a view."""
    return text.unfold(0, min(length + 1, len(text)), 1)


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    tokens = windows.t().long()
    return cross_entropy(model(tokens[:-1])[0].flatten(0, 1), tokens[1:].flatten())


def fit(model: nn.Module, text: Tensor, steps: int, batch: int, length: int, seed: int, label: str | None) -> Training:
    """`label` names the progress bar, if there is to be one. Under torchrun, each process takes its own batches."""
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    # Batches are drawn on the CPU, so that a seed means the same on any device.
    windows, generator = _windows(text, length), torch.Generator().manual_seed((seed * processes + rank) % 2**64)
    losses, started = [], time.perf_counter()
    for step in (progress := tqdm(range(steps), label, unit="step", disable=label is None)):
        if step == 1:  # the first step compiles
            synchronize(text.device)
            started = time.perf_counter()
        starts = torch.randint(len(windows), (batch,), generator=generator)
        loss = _loss(model, windows[starts.to(text.device, non_blocking=True)])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
        if step % 20 == 0:  # reading the loss waits for the GPU
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    synchronize(text.device)
    tokens = max(steps - 1, 1) * processes * batch * (windows.shape[1] - 1)
    return Training(torch.stack(losses).tolist(), tokens / (time.perf_counter() - started))


@torch.no_grad()
def held_out_loss(model: nn.Module, text: Tensor, batch: int, length: int) -> float:
    """In nats for each byte, over windows spread evenly through the text. It takes no more memory than training."""
    windows, count = _windows(text, length), min(HELD_OUT_WINDOWS, max(1, HELD_OUT_BYTES // length))
    chosen = windows[:: max(length, len(windows) // count)][:count]
    return sum(_loss(model, part).item() * len(part) for part in chosen.split(batch)) / len(chosen)


@torch.no_grad()
def sample(model: nn.Module, prompt: Tensor, count: int, temperature: float = 0.7) -> bytes:
    tokens, state, drawn = prompt.long()[:, None], None, []
    for _ in range(count):
        logits, state = model(tokens, state)
        drawn.append(int(torch.multinomial((logits[-1, 0].cpu() / temperature).softmax(-1), 1)))
        tokens = tokens.new_full((1, 1), drawn[-1])
    return bytes(drawn)
