"""What a row really launches, and how long the host takes to launch it. It runs the row's own shape, dry."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from lstm_triton.call import Signature
from lstm_triton.explanation import prepare_call
from lstm_triton.kernels.device import plan_for
from lstm_triton.kernels.plan import Plan
from lstm_triton.kernels.products import cublas
from lstm_triton.kernels.products.product import bind
from lstm_triton.kernels.triton_internals import Kernel
from lstm_triton.measure.contenders import OURS, contenders
from lstm_triton.measure.timing import Step
from lstm_triton.measure.workload import Workload

from ..counts import launches_of_pytorch
from ..dry_run import dry_run

HOST_CALLS = 200


class Launch(NamedTuple):
    kernel: Any  # as Triton compiled it
    grid: tuple[int, int]
    arguments: dict[str, Any]


class Matmul(NamedTuple):
    """One of cuBLAS's."""

    height: int
    depth: int
    width: int
    itemsize: int
    exact: bool = False
    aligned: bool = True  # the rows of all three matrices are whole 16 bytes


class Work(NamedTuple):
    signature: Signature
    plan: Plan
    steps: int
    batch: int
    rows: int
    launches: list[Launch]
    matmuls: list[Matmul]
    other_launches: int  # PyTorch's
    host_microseconds: float


@contextmanager
def _recording() -> Iterator[tuple[list[Launch], list[Matmul]]]:
    launches: list[Launch] = []
    matmuls: list[Matmul] = []

    def launch(kernel: Kernel, grid: tuple[int, int], stream: int, arguments: tuple[Any, ...]) -> None:
        named = dict(zip(kernel.compiled.src.fn.arg_names, arguments, strict=False))  # the constants come last
        launches.append(Launch(kernel.compiled, grid, named))

    def run(gemms: cublas.Gemms, given: Sequence[int], stream: int) -> None:
        for out, height, width, _, terms in bind(gemms.products, given):
            for left, right, depth in terms:
                aligned = all(each.stride * each.dtype.itemsize % 16 == 0 for each in (out, left, right))
                matmuls.append(Matmul(height, depth, width, left.dtype.itemsize, gemms.exact, aligned))

    with mock.patch.object(Kernel, "launch", launch), mock.patch.object(cublas.Gemms, "__call__", run):
        yield launches, matmuls


def _host_microseconds(step: Step) -> float:
    """The fastest call: whatever else runs can only add to it."""
    best = float("inf")
    # A large call with `lengths` masks its whole input, which is the GPU's work and not the host's.
    with mock.patch.object(torch, "where", lambda condition, chosen, otherwise: torch.empty_like(chosen)):
        for _ in range(HOST_CALLS):
            started = time.perf_counter()
            step()
            best = min(best, time.perf_counter() - started)
    return best * 1e6


def record(workload: Workload) -> Work:
    """On the kernels, whether or not `auto` would choose them."""
    with dry_run(), workload.precision():
        ours = contenders(workload, torch.device("cpu"))[OURS]
        call = prepare_call(ours.module, *ours.args, **ours.kwargs)[1]
        s = call.signature._replace(differentiable=not workload.inference_only)
        if s.folded:
            raise ValueError(f"{workload.name}: a projection that is folded into W_hh has no estimate")
        step = ours.training() if s.differentiable else ours.inference()
        step()  # compiles
        with _recording() as recorded, profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
            step()
        sizes = call.steps, call.batch, call.x.numel() // s.features
        host = _host_microseconds(step)
        return Work(s, plan_for(s, call.batch), *sizes, *recorded, launches_of_pytorch(profiler), host)
