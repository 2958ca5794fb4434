"""The least time that a workload could take, from this device's measured bandwidth and matmul rate."""

import torch

from lstm_triton.measure.timing import time_alternately
from lstm_triton.measure.workload import Workload


def measure_ceilings(device: torch.device, size: int) -> dict[str, float]:
    """Bytes and operations a second. The matmul is float16, which is also how the time loops run TF32."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    source, target = torch.ones(2, 4 * size, size, device=device)
    left, right = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    timings = time_alternately({"copy": lambda: target.copy_(source), "matmul": lambda: left @ right}, device)
    return {
        "bytes_per_second": 2 * source.nbytes / (timings["copy"].median / 1e3),
        "operations_per_second": 2 * size**3 / (timings["matmul"].median / 1e3),
    }


def floor_milliseconds(w: Workload, ceilings: dict[str, float]) -> float:
    """Each input, output, weight and gradient moves once. It ignores that each step must wait for the last."""
    length = (w.shortest + w.steps) / 2 if w.sequences in ("packed", "lengths") else w.steps
    rows, directions, weights = length * w.batch, 1 + w.bidirectional, w.weight_count
    moved = (rows * (w.input + directions * w.width) + weights) * getattr(torch, w.dtype).itemsize
    passes, products = (1, 1) if w.inference_only else (2, 3)
    return 1e3 * max(
        passes * moved / ceilings["bytes_per_second"], products * 2 * rows * weights / ceilings["operations_per_second"]
    )
