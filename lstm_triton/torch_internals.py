"""Every private PyTorch API that the package runs on, so that a new release of PyTorch is checked in one place."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch.autograd import forward_ad, profiler
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

Function = TypeVar("Function", bound=Callable[..., Any])

any_autocast_enabled = torch._C._is_any_autocast_enabled
below_autograd = torch._C._AutoDispatchBelowAutograd
dispatch_modes = torch._C._len_torch_dispatch_stack
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched=True` makes
_functorch_active, _is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
assert_in_graph = torch._assert_async
# The public properties of `torch.backends` take ten times as long, which shows in a single step.
cudnn_enabled = torch._C._get_cudnn_enabled
rnn_precision = partial(torch._C._get_fp32_precision_getter, "cuda", "rnn")
matmul_precision = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # not in CPU builds
FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
# A scope, and its variables that change on entering or leaving `parametrize.cached()`.
PARAMETRIZE_STATE = vars(parametrize), ("_cache_enabled", "_cache")
# PyTorch's recurrent operators, whatever `torch.lstm` and the rest have been replaced with.
STOCK_OPERATORS: dict[str, Callable[..., Any]] = {
    name + form: getattr(torch._C._VariableFunctions, name + form)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("", "_cell")
}


def replace_operators(stand_ins: Mapping[str, Callable[..., Any]]) -> None:
    """In `torch`, and in `torch._VF`, where `torch.nn` looks them up on every call."""
    from torch._dynamo.trace_rules import get_torch_obj_rule_map

    get_torch_obj_rule_map()  # Dynamo finds PyTorch's operators by name, once, and would take ours for them for good
    for name, function in stand_ins.items():
        torch.jit._builtins._register_builtin(function, f"aten::{name}")  # TorchScript still compiles the operator
        setattr(torch, name, function)
        setattr(torch._VF, name, function)


def restore_operators() -> None:
    for name, function in STOCK_OPERATORS.items():
        setattr(torch, name, function)
        delattr(torch._VF, name)  # it has only a `__getattr__`


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return _functorch_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a dispatch mode would see the operators that run now."""
    return _functorch_active() or forward_ad._current_level >= 0 or dispatch_modes() > 0 or _is_tracing()


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values: PyTorch has zeros without any, and negations yet to be made."""
    return tensor._is_zerotensor() or tensor.is_neg()


def make_matcher(tensors: Sequence[Tensor], free_axes: Sequence[Sequence[int]]) -> Callable[..., bool]:
    """A test, ten times faster than one in Python, of whether as many other tensors are like these. It keeps none.

    It compares their class, dtype, device, `requires_grad`, their sizes but along the `free_axes`, and their dispatch
    keys, which tell layouts, lazy tensors and wrappers apart. Strides may differ.
    """
    pairs = zip(tensors, free_axes, strict=True)
    sizes = [[None if axis in free else size for axis, size in enumerate(each.shape)] for each, free in pairs]
    strides = [[None] * each.dim() for each in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    if len(set(map(id, tensors))) == len(tensors):
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    # One test of several tensors fails whenever two of them are the same, as in hx=(zeros, zeros).
    each = [make_matcher([tensor], [free]) for tensor, free in zip(tensors, free_axes, strict=True)]
    return lambda *given: all([matches(tensor) for matches, tensor in zip(each, given, strict=True)])


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def unwrapped(tensor: Tensor) -> Tensor:
    """The values behind `torch.func`'s wrappers. Under `vmap`, those of the whole batch."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_certain(condition: Any) -> bool:
    """Whether a condition on sizes holds, without tying a compiled or exported graph to the answer."""
    if torch.compiler.is_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return bool(condition)


def is_dynamic(size: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's implementation runs with autograd switched off. This switches it on again."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        yield


def weight_names(layer: nn.RNNBase) -> list[list[str]]:
    """For each layer and direction. The module's own lists, which `all_weights` follows."""
    return layer._all_weights


def read_parameters(module: nn.Module, groups: Sequence[Sequence[str]]) -> list[Any]:
    """By name on every call: any copy goes stale under parametrizations, pruning and weight drop."""
    own = module._parameters  # ten times faster than getattr
    return [own[name] if name in own else getattr(module, name) for names in groups for name in names]


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dictionary, which also has the buffers that are None for now."""
    return module._buffers


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def flatten_replaced_weights(layer: nn.RNNBase) -> None:
    """Into the one buffer that cuDNN wants, as `torch.nn`'s forward pass would."""
    layer._update_flat_weights()
    drop_computed_weights(layer)


def drop_computed_weights(layer: nn.RNNBase) -> None:
    """`torch.nn` keeps the last value of each parametrized weight, with its graph, which `deepcopy` refuses.

    It computes them anew before it uses them.
    """
    layer._flat_weights = [each if each is None or each.is_leaf else each.detach() for each in layer._flat_weights]


DispatchMode = TorchDispatchMode
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_MODULE_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def fake_tensors() -> Any:
    """A mode in which new tensors have a shape, a type and a device, but no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode()


def caches_parametrizations() -> bool:
    return bool(parametrize._cache_enabled)


def is_recording_a_cell() -> bool:
    return hasattr(_get_current_dispatch_mode(), "records_a_cell")


def storage_of(tensor: Tensor) -> int:
    """The same for all views of one tensor, be it fake."""
    return tensor.untyped_storage()._cdata


def written_arguments(operator: Any) -> list[int]:
    return [
        index for index, each in enumerate(operator._schema.arguments) if each.alias_info and each.alias_info.is_write
    ]


def _dynamo_frame() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


def wants_full_graph() -> bool:
    """This and the next two are for a function that is `constant_when_compiled`."""
    return bool(_dynamo_frame().one_graph)


def is_changed_by_compiled_code(identities: Iterable[int]) -> bool:
    """Whether the code traced so far assigns to a global, or changes one of these objects. Dynamo does that later."""
    frame = _dynamo_frame()
    tracked, is_modified = frame.output.side_effects.id_to_variable, frame.output.side_effects.is_modified
    return bool(frame.symbolic_globals) or any(is_modified(tracked[each]) for each in identities if each in tracked)


def guard_compiled_code(holds: Callable[[], bool], otherwise: str) -> None:
    """The code that is being compiled is used only while `holds()`."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [otherwise], {"holds": holds})

    install_guard(GlobalStateSource().make_guard(add))
