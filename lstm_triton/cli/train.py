"""Train a byte-level language model on a file."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import distributed, nn

from .. import GRU, LSTM, RNN, explain
from ..measure.workload import DTYPE_NAMES, GATES
from .language_model import EMBEDDING, ByteModel, fit, held_out_loss, sample
from .memory import require_host_memory
from .options import UsageError, add_sizes, whole_number

LAYERS = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
SHORTEST_FILE = 4  # a byte and its successor to train on, and the same to hold out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="any file (default: Python's own help text)")
    parser.add_argument("--cell", choices=LAYERS, default="LSTM", help="the layer (default LSTM)")
    parser.add_argument(
        "--dtype", choices=DTYPE_NAMES, default="float32", help="16 bits use autocast (default float32)"
    )
    add_sizes(
        parser,
        steps=(1000, "optimizer steps"),
        hidden=(256, "the layer's width"),
        layers=(1, "stacked layers"),
        batch=(32, "sequences in a step, for each process"),
        length=(64, "bytes in a sequence"),
        sample=(300, "bytes to draw from the trained model"),
    )
    seed = whole_number(-(2**63), 2**64 - 1)  # what torch.manual_seed takes
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="for the weights and the batches (default 0)")
    parser.add_argument("--compare", action="store_true", help="also train torch.nn's layer from the same seed")


def _read(file: Path | None) -> bytes:
    try:
        if file is not None:
            require_host_memory(2 * file.stat().st_size, f"reading {file}")
        data = "\n".join(topics.values()).encode() if file is None else file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    if len(data) < SHORTEST_FILE:
        raise UsageError(f"{file} has {len(data)} bytes, and training needs at least {SHORTEST_FILE}")
    return data


@contextmanager
def _own_device() -> Iterator[torch.device]:
    """Joins the other processes, if torchrun started this one."""
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus))
    if not distributed.is_torchelastic_launched():
        yield device
        return
    distributed.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def _printable(data: bytes) -> str:
    """A model of a binary file may draw terminal escapes, or characters that the terminal cannot encode."""
    text = "".join(each for each in data.decode(errors="replace") if each.isprintable() or each in "\n\t")
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def _host_bytes(args: argparse.Namespace, length: int, device: torch.device) -> int:
    """Roughly. For a GPU, the host only draws the weights. A CPU also holds gradients, Adam's state and activations."""
    weights = args.hidden * (GATES[args.cell] * (EMBEDDING + args.hidden * (2 * args.layers - 1)) + 256)
    if device.type == "cuda":
        return 4 * weights + 8 * args.batch
    activations = length * args.batch * (2 * EMBEDDING + 12 * args.layers * args.hidden + 3 * 256)
    return 4 * ((5 + 2 * args.compare) * weights + activations)


def run(args: argparse.Namespace) -> None:
    data = _read(args.file)
    contenders: dict[str, Callable[..., nn.Module]] = {f"lstm_triton.{args.cell}": LAYERS[args.cell]}
    if args.compare:
        contenders[f"torch.nn.{args.cell}"] = getattr(nn, args.cell)
    with _own_device() as device:
        speaks = not distributed.is_initialized() or distributed.get_rank() == 0
        held = max(2, len(data) // 20)
        length = min(args.length, len(data) - held - 1)
        require_host_memory(_host_bytes(args, length, device), "these sizes")
        training, held_out = (
            torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device).split([len(data) - held, held])
        )
        models, lines = [], []
        for name, layer in contenders.items():
            torch.manual_seed(args.seed)
            models.append(model := ByteModel(layer, args.hidden, args.layers, getattr(torch, args.dtype)).to(device))
            if speaks and layer is LAYERS[args.cell]:
                print(f"text: {len(data):,} bytes of {args.file or 'pydoc_data'}, the last {held:,} held out")
                with model.precision(device):
                    how = explain(model.recurrent, torch.empty(length, args.batch, EMBEDDING, device=device))
                print(f"path: {how}", flush=True)
            speed = fit(
                model, training, args.steps, args.batch, length, args.seed, name if speaks else None
            ).tokens_per_second
            loss = held_out_loss(model, held_out, args.batch, length)
            lines.append(f"{name:<17} held-out loss {loss:.3f} nats/byte, {speed:,.0f} tokens/s")
        if speaks:
            print(*lines, "sample:", _printable(sample(models[0], held_out[:length], args.sample)), sep="\n")
