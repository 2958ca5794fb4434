"""A byte-level language model and its training loop."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from ..measure.accuracy import autocast
from ..measure.timing import synchronize

EMBEDDING = 64
HELD_OUT_WINDOWS, HELD_OUT_BYTES = 512, 32_768  # the most that the held-out loss reads, whatever the file


class ByteModel(nn.Module):
    """A 16-bit `dtype` is that of autocast. The weights stay in float32, as Adam's small updates need."""

    def __init__(
        self, layer: Callable[..., nn.Module], hidden: int, layers: int, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.embedding = nn.Embedding(256, EMBEDDING)
        self.recurrent = layer(EMBEDDING, hidden, layers)
        self.head = nn.Linear(hidden, 256)

    def precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else autocast(device.type, self.dtype)

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """From [steps, batch] bytes to the logits of each next byte."""
        with self.precision(tokens.device):
            output, state = self.recurrent(self.embedding(tokens), state)
            return self.head(output).float(), state


class Training(NamedTuple):
    losses: list[float]
    tokens_per_second: float


def _windows(text: Tensor, length: int) -> Tensor:
    """Every run of `length` bytes with the byte after it, as a view."""
    return text.unfold(0, min(length + 1, len(text)), 1)


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    tokens = windows.t().long()
    return cross_entropy(model(tokens[:-1])[0].flatten(0, 1), tokens[1:].flatten())


def fit(model: ByteModel, text: Tensor, steps: int, batch: int, length: int, seed: int, label: str | None) -> Training:
    """`label` names the progress bar, if there is to be one. Under torchrun, each process takes its own batches."""
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    trained = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    scaler = torch.GradScaler(text.device.type, enabled=model.dtype == torch.float16)  # or gradients underflow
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
        loss = _loss(trained, windows[starts.to(text.device, non_blocking=True)])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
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
