"""What Triton's active driver can run. Everything is asked of the driver, not of `torch.cuda`."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .plan import Plan, make_plan

OLDEST_ARCHITECTURE = 80
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_NOTHING = nullcontext()
_without_driver: dict[torch.device, str] = {}


@cache
def _triton() -> ModuleType:
    import triton

    return triton


def active_driver() -> Any:
    return _triton().runtime.driver.active


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else _NOTHING


def current(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current GPU, wherever the tensors are."""
    index = tensor.get_device()
    return _NOTHING if index < 0 or index == torch.cuda.current_device() else torch.cuda.device(index)


@cache
def _multiprocessors(driver: Any, device: torch.device) -> int:
    with _on(device):
        return int(driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"])


def multiprocessors(device: torch.device) -> int:
    return _multiprocessors(active_driver(), device)


def plan_for(call: Call) -> Plan:
    sms = multiprocessors(call.x.device)
    return make_plan(
        call.cell,
        call.hidden,
        call.batch,
        len(call.weights),
        call.steps == 1,
        call.exact,
        call.x.element_size() == 2,
        sms,
    )


@cache
def _driver_obstacle(driver: Any, device: torch.device) -> str | None:
    takes = driver.get_active_torch_device().type
    if device.type != takes:
        return f"the tensors are on {device.type}, and Triton's driver runs on {takes}"
    with _on(device):
        target = driver.get_current_target()
    if target.backend != "cuda":
        return f"the kernels need an NVIDIA GPU, and Triton's target is {target.backend}"
    if target.arch < OLDEST_ARCHITECTURE:
        return f"the kernels need sm_{OLDEST_ARCHITECTURE} or newer, and this GPU is sm_{target.arch}"
    if _triton().knobs.runtime.interpret:
        return "Triton's interpreter (TRITON_INTERPRET) cannot run these kernels"
    return None


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such tensors, or None if they can."""
    if dtype not in DTYPES:
        return f"the kernels take float32, float16 and bfloat16, not {dtype}"
    if device in _without_driver:
        return _without_driver[device]
    try:
        driver = active_driver()
    except Exception as error:  # no Triton, no GPU, or no C compiler for Triton's own launcher
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        reason = "Triton is not installed" if missing else f"Triton has no working GPU driver ({error})"
        if device.type == "cuda":  # where `auto` asks on every call, and each failure may run the compiler again
            _without_driver[device] = reason
        return reason
    return _driver_obstacle(driver, device)
