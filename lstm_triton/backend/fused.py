"""The kernels. They have a backward pass of their own, which `runtime/autograd.py` joins to `forward`."""

import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Downstream, KernelError, Needs, Result, Signature, Upstream
from ..kernels import device as kernel_device
from ..torch_internals import constant_when_compiled, current_gpu

NAME = "kernels"
_failures: dict[tuple[Any, ...], str] = {}  # by kind of layer, so that a compiler that failed is not run again
_backward_failures: set[tuple[Any, ...]] = set()
failure_count = 0  # part of a prepared call's key, as a failure changes routes
_warned: set[torch.device] = set()


def _warn_once(device: torch.device, reason: str) -> None:
    if device not in _warned:
        _warned.add(device)
        warnings.warn(f"lstm_triton falls back to PyTorch on {device}: {reason}", RuntimeWarning, stacklevel=2)


@constant_when_compiled
def device_obstacle(device: torch.device, dtype: torch.dtype, warn: bool) -> str | None:
    found = kernel_device.obstacle(device, dtype)
    if found and found.is_fault and warn:
        _warn_once(device, found.reason)
    return found and found.reason


def _kind(signature: Signature) -> tuple[Any, ...]:
    s = signature
    return s.device, s.cell, s.hidden, s.dtype, s.exact, s.one_step, s.projected and not s.folded


def obstacle(signature: Signature) -> str | None:
    found = device_obstacle(signature.device, signature.dtype, signature.backend == "auto")
    return found if found or torch.compiler.is_compiling() else failure(signature)


def failure(signature: Signature) -> str | None:
    return _failures.get(_kind(signature)) if _failures else None


def has_backward(signature: Signature) -> bool:
    """Under `triton`, a backward pass that failed before fails again, and says why."""
    if not (_failures or _backward_failures):
        return True
    return not failure(signature) and (signature.backend != "auto" or _kind(signature) not in _backward_failures)


def give_up(signature: Signature, error: KernelError, only_backward: bool = False) -> None:
    """Under `auto`, leave this kind of layer to PyTorch from now on. Under `triton`, raise the error.

    After a failure in backward, forward stays as it is: checkpointing must be able to repeat the passes made so far.
    """
    global failure_count
    if signature.backend != "auto":
        raise error
    if only_backward:
        _backward_failures.add(_kind(signature))
    else:
        _failures[_kind(signature)] = str(error)
        failure_count += 1
    _warn_once(signature.device, str(error))


@cache
def _passes() -> Any:
    """Not imported with the package, which works without Triton."""
    try:
        from ..kernels import passes
    except Exception as error:
        raise KernelError(f"the kernels do not load in this Triton ({type(error).__name__}: {error})") from error
    return passes


@lru_cache(256)
def _stack(signature: Signature, driver: Any) -> Any:
    return _passes().Stack(signature, driver)


def forget_plans() -> None:
    _stack.cache_clear()


def forget() -> None:
    """Drop all that was worked out or has failed."""
    forget_plans()
    _failures.clear()
    _backward_failures.clear()
    _warned.clear()


def forward(call: Call) -> tuple[Result, list[Tensor | None]]:
    """Also returns what `backward` needs, if the call is differentiable."""
    passes, gpu = _passes(), call.x.get_device()
    if gpu >= 0 and gpu != current_gpu():
        with kernel_device.on(call.x.device):
            return forward(call)
    return passes.forward(_stack(call.signature, passes.active_driver()), call)


def backward(
    call: Call, y: Tensor | None, kept: Sequence[Tensor | None], upstream: Upstream, needs: Needs
) -> Downstream:
    passes, gpu = _passes(), call.x.get_device()
    if gpu >= 0 and gpu != current_gpu():
        with kernel_device.on(call.x.device):
            return backward(call, y, kept, upstream, needs)
    return passes.backward(_stack(call.signature, passes.active_driver()), call, y, kept, upstream, needs)


def run(call: Call) -> Result:
    return forward(call)[0]
