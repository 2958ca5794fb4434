"""What Triton's active driver can run. It is asked, not `torch.cuda`. This file works without Triton."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

from ..call import Signature
from .plan import Limits, Plan, make_plan

OLDEST_ARCHITECTURE = 80
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Obstacle(NamedTuple):
    reason: str
    is_fault: bool = False  # the GPU is one that the kernels are made for, so its owner expects them to run


_without_driver: dict[torch.device, Obstacle] = {}
tuned_plans: dict[tuple[Signature, int], Plan] = {}  # what `tune` has chosen, by `plan_key`


def active_driver() -> Any:
    from .triton_internals import active_driver

    return active_driver()


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton compiles for the current GPU and launches on it, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def _limits(driver: Any, device: torch.device) -> Limits:
    with on(device):
        properties = driver.utils.get_device_properties(driver.get_current_device())
        is_hopper = driver.get_current_target().arch == 90

    @cache
    def clusters(blocks: int) -> int:
        from .triton_internals import clusters_at_once

        with on(device):
            return clusters_at_once(blocks, properties["max_shared_mem"]) if is_hopper else 0

    return Limits(properties["multiprocessor_count"], properties["max_shared_mem"], is_hopper, clusters)


def limits_of(device: torch.device) -> Limits:
    return _limits(active_driver(), device)


def default_plan_for(signature: Signature, batch: int) -> Plan:
    return make_plan(signature, batch, limits_of(signature.device))


def plan_key(signature: Signature, batch: int) -> tuple[Signature, int]:
    """Without what only says how the call came to the kernels."""
    return signature._replace(backend="", vetted=False), batch


def plan_for(signature: Signature, batch: int) -> Plan:
    return tuned_plans.get(plan_key(signature, batch)) or default_plan_for(signature, batch)


def is_supported_gpu(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.cuda is None or not torch.cuda.is_available():
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor >= OLDEST_ARCHITECTURE


@cache
def _driver_obstacle(driver: Any, device: torch.device) -> Obstacle | None:
    from .triton_internals import is_interpreted

    takes = driver.get_active_torch_device().type
    if device.type != takes:
        return Obstacle(f"the tensors are on {device.type}, and Triton's driver runs on {takes}")
    with on(device):
        target = driver.get_current_target()
    if target.backend != "cuda":
        return Obstacle(f"the kernels need an NVIDIA GPU, and Triton's target is {target.backend}")
    if target.arch < OLDEST_ARCHITECTURE:
        return Obstacle(f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer, and this GPU is sm_{target.arch}")
    if is_interpreted():
        return Obstacle("Triton's interpreter (TRITON_INTERPRET) cannot run these kernels", is_fault=True)
    return None


def obstacle(device: torch.device, dtype: torch.dtype) -> Obstacle | None:
    """Why the kernels cannot run on such tensors, or None if they can."""
    if dtype not in DTYPES:
        return Obstacle(f"the kernels take float32, float16 and bfloat16, not {dtype}")
    if device in _without_driver:
        return _without_driver[device]
    try:
        return _driver_obstacle(active_driver(), device)
    except Exception as error:  # no Triton, no GPU, or no C compiler for Triton's own launcher
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        reason = "Triton is not installed" if missing else f"Triton has no working GPU driver ({error})"
    found = Obstacle(reason, is_supported_gpu(device))
    if device.type == "cuda":  # where `auto` asks for every new signature, and each failure may run the compiler again
        _without_driver[device] = found
    return found
