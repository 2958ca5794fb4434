"""Launching a kernel with little Python."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, int], warps: int, cooperative: bool, *arguments: Any) -> None:
    kernel[grid](*arguments, num_warps=warps, launch_cooperative_grid=cooperative)
