"""The ways in which one kind of call can run, and putting one of them in force."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

from .. import use_backend
from ..backend import aten, fused
from ..call import KernelError, Signature
from ..kernels import device as kernel_device
from ..kernels.candidates import candidate_plans
from ..kernels.plan import Plan
from ..observation import SeenCall
from ..runtime import preparation, profiling
from ..runtime.execution import make_runner
from ..runtime.routing import Route, available_route, choose_route
from .timing import Step

DEFAULT_PLAN = "default"


class Choice(NamedTuple):
    route: Route
    plans: dict[Signature, Plan]  # for each signature that reaches the kernels; where one is missing, its default


class Choices:
    """For calls with the signature and the batch size of this one. `step` makes such a call."""

    def __init__(self, seen: SeenCall, step: Step) -> None:
        s = self.signature = seen.call.signature
        self.batch, self._prepared = seen.call.batch, seen.prepared
        self.default_route = choose_route(s, self.batch, "", False, False)
        self._launched = _launched_signatures(step) if available_route(s).backend is fused else []
        self.by_name = {name: Choice(Route(fused), plans) for name, plans in self._plans().items()}
        # A tensor subclass is routed apart, and under autocast PyTorch's operator would round the states.
        self.may_reroute = s.backend == "auto" and s.vetted and s.dtype == s.state_dtype and not aten.obstacle(s)
        if self.default_route.backend is fused:
            self.default = DEFAULT_PLAN
            if self.may_reroute:
                self.by_name[aten.NAME] = Choice(Route(aten, "tune chose it over the kernels"), {})
        else:
            self.default = self.default_route.backend.NAME
            self.by_name = (self.by_name if self.may_reroute else {}) | {self.default: Choice(self.default_route, {})}

    def _plans(self) -> dict[str, dict[Signature, Plan]]:
        found: dict[str, dict[Signature, Plan]] = {DEFAULT_PLAN: {}} if self.default_route.backend is fused else {}
        for each in self._launched:
            for name, plan in candidate_plans(each, self.batch, kernel_device.limits_of(each.device)).items():
                found.setdefault(name, {})
                if name != DEFAULT_PLAN:
                    found[name][each] = plan._replace(reason=f"tune chose the plan '{name}'")
                    found[name].setdefault(self.signature, found[name][each])  # which is what `explain` asks about
        return found

    def keep(self, name: str) -> None:
        route, plans = self.by_name[name]
        for each in (self.signature, *self._launched):
            kernel_device.tuned_plans.pop(kernel_device.plan_key(each, self.batch), None)
        kernel_device.tuned_plans.update({kernel_device.plan_key(each, self.batch): plans[each] for each in plans})
        preparation.rerouted.pop((self.signature, self.batch), None)
        if route.backend is not self.default_route.backend:
            run = profiling.named(make_runner(route, self.signature, is_eager=True), self.signature)
            preparation.rerouted[self.signature, self.batch] = self._prepared._replace(route=route, run=run)
        fused.forget_plans()

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """A plan is tried under "triton": "auto" would take its failure for that of every plan."""
        on_kernels = self.by_name[name].route.backend is fused
        with mock.patch.dict(kernel_device.tuned_plans), mock.patch.dict(preparation.rerouted):
            try:
                self.keep(name)
                with use_backend("triton" if on_kernels else self.signature.backend):  # type: ignore[arg-type]
                    yield
            finally:
                fused.forget_plans()


def _launched_signatures(step: Step) -> list[Signature]:
    """Mostly the call's own. With a trace or a folded projection, each layer has one."""
    fused.forget_plans()
    with mock.patch.object(kernel_device, "plan_for", wraps=kernel_device.plan_for) as plan_for:
        with use_backend("triton"), suppress(KernelError):  # each plan will report it
            step()
    return list(dict.fromkeys(each.args[0] for each in plan_for.call_args_list))


def forget_choices() -> None:
    kernel_device.tuned_plans.clear()
    preparation.rerouted.clear()
    fused.forget_plans()
