"""Other plans than a row's default, and how to force one. The part of the sweep that knows the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from lstm_triton import use_backend
from lstm_triton.backend import fused
from lstm_triton.explanation import prepare_call
from lstm_triton.kernels import device as kernel_device
from lstm_triton.kernels.candidates import candidate_plans
from lstm_triton.kernels.plan import Plan
from lstm_triton.measure.contenders import OURS, contenders
from lstm_triton.measure.workload import Workload


def candidates(w: Workload, device: torch.device) -> dict[str, Plan]:
    ours = contenders(w, device)[OURS]
    with use_backend("triton"):
        signature = prepare_call(ours.module, *ours.args, **ours.kwargs)[1].signature
    return candidate_plans(signature, w.batch, kernel_device.limits_of(signature.device))


@contextmanager
def forced(plan: Plan) -> Iterator[None]:
    fused.forget()
    try:
        with use_backend("triton"), mock.patch.object(kernel_device, "plan_for", lambda signature, batch: plan):
            yield
    finally:
        fused.forget()
