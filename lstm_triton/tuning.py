"""Timing a model's recurrent layers on the user's own GPU, and keeping the fastest way to run each."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from tqdm import tqdm

from .backend import fused
from .call import KernelError
from .explanation import describe_shape
from .measure import replay
from .measure.choices import Choices, forget_choices
from .measure.comparison import Judge
from .measure.contenders import TORCH, Contender
from .measure.timing import Step, time_alternately
from .measure.workers import one_line
from .observation import SeenCall, observe
from .patching import suspended
from .restoring import random_state_kept

LEAST_GAIN = 1.03  # less than this is likely to be noise, and not worth results that differ from run to run


@dataclass(frozen=True)
class TunedCall:
    """One kind of call, which several layers may make."""

    layers: tuple[str, ...]
    shape: str
    passes: str  # "training" is forward and backward, and "inference" forward alone
    default: str  # the choice that runs without `tune`
    kept: str
    milliseconds: dict[str, float]  # for each choice that was right, and for "torch.nn" if it has such a layer
    rejected: dict[str, str]  # why each of the others was not timed
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float | None:
        """Of the choice that was kept, over torch.nn."""
        times = self.milliseconds
        return times[TORCH] / times[self.kept] if TORCH in times and self.kept in times else None


class Tuning(tuple[TunedCall, ...]):
    """Prints as a table."""

    def __repr__(self) -> str:
        table = [["layer", "shape", "passes", "torch.nn ms", "untuned ms", "tuned ms", "speed-up", "kept"]]
        notes = []
        for row in self:
            layers, timed = ", ".join(row.layers), (TORCH, row.default, row.kept)
            times = [f"{row.milliseconds[name]:.3f}" if name in row.milliseconds else "-" for name in timed]
            table.append(
                [layers, row.shape, row.passes, *times, f"{row.speedup:.2f}x" if row.speedup else "-", row.kept]
            )
            notes += [f"{layers}: {note}" for note in row.notes]
            notes += [f"{layers}: '{name}' was rejected: {reason}" for name, reason in row.rejected.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, cells, "<<<>>>><", widths)).rstrip() for cells in table]
        return "\n".join(lines + notes)


def _faults(choices: Choices, judge: Judge, ours: Contender, step: Step, title: str) -> dict[str, str]:
    """Most of the time goes here, where each plan is compiled."""
    found = {}
    for name in tqdm(choices.by_name, f"tuning {title}", leave=False, unit="plan", disable=None):
        with choices.trying(name):
            try:
                faults = judge(ours, step)[1]
            except KernelError as error:
                faults = [str(error)]
        found.update({name: faults[0]} if faults else {})
    return found


def _fastest(milliseconds: dict[str, float], default: str) -> str:
    ours = {
        name: time / LEAST_GAIN if name == default else time for name, time in milliseconds.items() if name != TORCH
    }
    return min(ours, key=ours.__getitem__, default=default)


def _tune_calls(calls: list[SeenCall]) -> TunedCall:
    seen, layers = max(calls, key=lambda each: each.call.steps), tuple(dict.fromkeys(each.layer for each in calls))
    s = seen.call.signature
    passes = "training" if s.differentiable else "inference"
    with replay.settings_of(seen):
        ours, baseline = replay.contenders_for(seen)
        step = getattr(ours, passes)()
        choices = Choices(seen, step)
        rejected = _faults(choices, Judge(replay.tolerance(s), s.differentiable), ours, step, layers[0])
        notes = ["torch.nn was timed without the resets"] if s.reset and baseline else []
        if choices.default_route.backend is not fused and choices.default in rejected:  # it is what users have anyway
            notes.append(f"PyTorch's own error is beyond our limit: {rejected.pop(choices.default)}")
        steps = {name: step for name in choices.by_name if name not in rejected}
        settings = {name: partial(choices.trying, name) for name in steps}
        try:
            if baseline is not None:
                (stock_step := getattr(baseline, passes)())()
                steps[TORCH] = stock_step
        except RuntimeError as error:  # cuDNN refuses some of what the kernels run
            rejected[TORCH] = one_line(error)
        timings = time_alternately(steps, s.device, settings=settings)
    milliseconds = {name: timing.median for name, timing in timings.items()}
    choices.keep(kept := _fastest(milliseconds, choices.default))
    if all(each.route.backend is not fused for each in choices.by_name.values()):
        notes.append(f"there was nothing to choose: {choices.default_route.reason}")
    shape = describe_shape(seen.call)
    return TunedCall(layers, shape, passes, choices.default, kept, milliseconds, rejected, tuple(notes))


def tune(model: nn.Module, *inputs: Any, **keywords: Any) -> Tuning:
    """Check and time each way of running the recurrent layers of `model(*inputs, **keywords)`, and keep the fastest.

    Call it as the model will be called: under `no_grad` for inference, and under any autocast. A choice holds in this
    process, for calls of that kind and batch size at any length. The model and the random state stay as they were.
    """
    seen = observe(model, inputs, keywords)
    if stock := [layer for layer, was_called in seen.unreached.items() if was_called]:
        message = f"tune left out {', '.join(stock)}, which lstm_triton does not run: use convert() or patch() first"
        warnings.warn(message, stacklevel=2)
    elif not seen.calls:
        warnings.warn(f"tune found no call of a recurrent layer in {type(model).__name__}", stacklevel=2)
    kinds: dict[Any, list[SeenCall]] = {}
    for each in seen.calls:
        if each.call.batch:
            kinds.setdefault((each.call.signature, each.call.batch), []).append(each)
    with random_state_kept(), suspended():
        return Tuning([_tune_calls(calls) for calls in kinds.values()])


def untune() -> None:
    """Forget every choice that `tune` has made."""
    forget_choices()
