"""Running one step on fake tensors, and noting every ATen operator. No data is read and no random number is drawn."""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ..torch_internals import FAKE_TENSOR_LOGGER, DispatchMode, fake_tensors, storage_of, written_arguments
from .decompositions import ALWAYS, FUNCTIONS, IN_PLACE, IN_THE_LOOP
from .values import Obstacle, Value, Varies, in_order, replace_each, values_in

aten = torch.ops.aten
RANDOM = (aten.rand.default, aten.randn.default)
# These go round the dispatcher, so no recording would show them.
_UNSEEN = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "register_hook", "retain_grad", "__set__"}


class Recording(NamedTuple):
    given: list[Value]  # the inputs, the states, the constants, and then the cell's own tensors
    output: Value
    new_states: list[Value]


def _are_apart(one: Tensor, other: Tensor) -> bool:
    """Whether two views are different columns of one matrix, as gates are."""
    if one.dim() != 2 or one.stride() != other.stride() or one.stride(1) != 1 or one.stride(0) == 0:
        return False
    left, right = sorted((each.storage_offset(), each.storage_offset() + each.shape[1]) for each in (one, other))
    return bool(left[1] <= right[0] and right[1] <= one.stride(0))


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _UNSEEN:
            raise Obstacle("the cell sets a tensor's attribute" if name == "__set__" else f"the cell calls {name}")
        return FUNCTIONS.get(function, function)(*args, **(kwargs or {}))


class Recorder(DispatchMode):
    records_a_cell = True

    def __init__(self) -> None:
        super().__init__()
        self.with_grad = torch.is_grad_enabled()
        self.known: dict[int, tuple[Tensor, Value]] = {}  # by the tensor's id
        self.stand_ins: dict[int, Tensor] = {}  # by the id of one of the cell's real tensors
        self.given: dict[int, str] = {}  # the names of the call's tensors, by their stand-in's storage

    def give(self, like: Tensor, label: str, varies: Varies, is_own: bool = False) -> tuple[Tensor, Value]:
        """An input loses its axis of steps. A state has a gradient from the second step on, whatever it starts as."""
        shape, needs_grad = tuple(like.shape[varies == Varies.BY_STEP :]), self.with_grad and like.requires_grad
        is_tracked = needs_grad or (self.with_grad and like.is_floating_point() and varies == Varies.WITH_STATE)
        fake = torch.empty(shape, dtype=like.dtype, device=like.device, requires_grad=is_tracked and not is_own)
        value = Value(None, (), shape, like.dtype, like.device, varies, needs_grad, label=label)
        self.known[id(fake)], self.given[storage_of(fake)] = (fake, value), label
        if is_own:
            self.stand_ins[id(like)] = fake
        return fake, value

    def value_of(self, tensor: Tensor) -> Value:
        tensor = self.stand_ins.get(id(tensor), tensor)
        if id(tensor) not in self.known:
            raise Obstacle("the cell reads a tensor that is neither its argument, nor its attribute, nor a variable")
        return self.known[id(tensor)][1]

    def _tensor_for(self, value: Value) -> Tensor:
        fake = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        self.known[id(fake)] = fake, value
        return fake

    def _note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        operands = list(values_in((args, kwargs)))
        varies = max([each.varies for each in operands], default=Varies(function in RANDOM))
        needs_grad = function is not aten.detach.default and any(each.requires_grad for each in operands)

        def describe(function: Any, args: Any, kwargs: Any, tensor: Tensor, needs_grad: bool) -> Value:
            facts = tuple(tensor.shape), tensor.dtype, tensor.device, varies
            return Value(function, tuple(args), *facts, needs_grad and tensor.is_floating_point(), kwargs)

        results = [result] if isinstance(result, Tensor) else result
        if not isinstance(results, tuple | list) or not all(isinstance(each, Tensor) for each in results):
            raise Obstacle(f"{function} is not fused")
        whole = describe(function, args, kwargs, results[0], needs_grad)
        for index, tensor in enumerate(results):
            value = whole if tensor is result else describe(operator.getitem, (whole, index), {}, tensor, needs_grad)
            if self.with_grad and not torch.is_grad_enabled():
                value = describe(aten.detach.default, (value,), {}, tensor, False)
            self.known[id(tensor)] = tensor, value

    def _in_place(self, function: Any, target: Tensor, args: Any, kwargs: Any) -> Tensor:
        """The tensor now stands for the new value. Other views of its memory may not be read again."""
        name, storage = function.overloadpacket.__name__.removesuffix("_"), storage_of(target)
        if storage in self.given:
            raise Obstacle(f"{function} changes {self.given[storage]} in place")
        if self.with_grad and target.requires_grad and not torch.is_grad_enabled():
            raise Obstacle(f"{function} changes a tensor behind autograd's back")
        if torch.Tag.inplace_view in function.tags or not hasattr(aten, name):
            raise Obstacle(f"{function} is not fused")
        with self:
            out_of_place = IN_PLACE.get(name) or ALWAYS.get(name, getattr(aten, name))
            result = out_of_place(target, *args, **kwargs).to(target.dtype)
        self.known[id(target)] = target, self.value_of(result)
        for other, value in list(self.known.values()):
            if other is not target and storage_of(other) == storage and not _are_apart(other, target):
                fault = f"{function} changes a part of a tensor that is read later"
                self.known[id(other)] = other, replace(value, fault=fault)
        return target

    def _parts_of(self, tensor: Any) -> list[tuple[Tensor, int, int]]:
        """If it is a `cat` of states and more, along its last axis: each part, with its start and its width."""
        value = self.value_of(tensor) if isinstance(tensor, Tensor) else None
        if value is None or value.fault or value.name != "cat" or value.varies != Varies.WITH_STATE:
            return []
        if (*value.args[1:], 0)[0] not in (-1, len(value.shape) - 1):
            return []
        parts = [each for each in value.args[0] if each.size]
        starts = accumulate([each.shape[-1] for each in parts], initial=0)
        return [(self._tensor_for(each), start, each.shape[-1]) for each, start in zip(parts, starts, strict=False)]

    def _part_by_part(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """A product with cat([x, h]) is one that can leave the loop, plus one that cannot. So is dropout on it."""
        parts = self._parts_of(args[0]) if args else []
        if parts and function is aten.mm.default:
            weight = args[1].t()
            return reduce(torch.add, [part.to(weight.dtype).mm(weight.narrow(1, *at).t()) for part, *at in parts])
        if not parts or not (torch.Tag.pointwise in function.tags or function is aten._to_copy.default):
            return None

        def cut(start: int, width: int, other: Tensor) -> Tensor:
            return other if other.shape[-1:] != args[0].shape[-1:] else other.narrow(-1, start, width)

        rests = [replace_each(Tensor, partial(cut, start, width), args[1:]) for _, start, width in parts]
        pieces = [
            function(part.to(args[0].dtype), *rest, **kwargs) for (part, *_), rest in zip(parts, rests, strict=True)
        ]
        return torch.cat(pieces, -1)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if function.namespace == "prim":  # asks for a tensor's device or layout
            return function(*args, **kwargs)
        if function is aten.lift_fresh.default:  # torch.tensor(...), whose numbers are in the cell's code
            self._note(args[0].detach, (), {}, result := function(*args))
            return result
        args, kwargs = replace_each(Tensor, lambda each: self.stand_ins.get(id(each), each), (args, kwargs))
        recorded_args, recorded_kwargs = recorded = replace_each(Tensor, self.value_of, (args, kwargs))
        if written := written_arguments(function):
            if written != [0]:
                raise Obstacle(f"{function} writes to its arguments")
            return self._in_place(function, args[0], args[1:], kwargs)
        is_recurrent = any(each.varies == Varies.WITH_STATE for each in values_in(recorded))
        with self:
            if decomposition := ALWAYS.get(name) or (is_recurrent and IN_THE_LOOP.get(name)):
                return decomposition(*args, **kwargs)
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if (result := self._part_by_part(function, args, kwargs)) is not None:
                return result
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags) and name != "index":
            raise Obstacle(f"{function} makes the step depend on a tensor's values, as `if` and `item` do")
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        if function.namespace != "aten" or (is_random and function not in RANDOM):
            raise Obstacle(f"{function} is not fused")
        result = function(*args, **kwargs)
        self._note(function, recorded_args, recorded_kwargs, result)
        return result


def _forbid_custom_gradients(results: Sequence[Tensor], own: Sequence[Tensor]) -> None:
    """The recording has only their forward operators."""
    earlier = {None, *[each.grad_fn for each in own]}

    def inputs_of(node: Any) -> list[Any]:
        return [] if node in earlier else [each for each, _ in node.next_functions]

    for node in in_order([each.grad_fn for each in results], inputs_of):
        if isinstance(node, BackwardCFunction) and node not in earlier:
            raise Obstacle(f"{type(node).__name__.removesuffix('Backward')} is an autograd.Function of the cell's own")


@contextmanager
def _in_isolation() -> Iterator[None]:
    """Autocast's cache must get no fake tensor, and a checkpoint around the call must count none.

    Fake tensors log a traceback for a wrong shape, which the loop is about to raise.
    """

    def refuse(record: logging.LogRecord) -> bool:
        return False

    (logger := logging.getLogger(FAKE_TENSOR_LOGGER)).addFilter(refuse)
    with_grad, caches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_grad),
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        logger.removeFilter(refuse)


def record(
    step: Callable[..., tuple[Any, Sequence[Tensor]]],
    inputs: Sequence[Tensor],
    states: Sequence[Tensor],
    constants: Sequence[Tensor],
    own: Sequence[Tensor],
    labels: Sequence[str],
) -> Recording:
    """`step(inputs, states, constants)` returns the output and the new states. `inputs` are time-major."""
    groups = (inputs, "x", Varies.BY_STEP), (states, "state", Varies.WITH_STATE), (constants, "constant", Varies.NEVER)
    with _in_isolation(), fake_tensors():
        recorder = Recorder()
        given = [
            [recorder.give(each, f"{label}[{index}]", varies) for index, each in enumerate(group)]
            for group, label, varies in groups
        ]
        given.append([recorder.give(each, label, Varies.NEVER, True) for each, label in zip(own, labels, strict=True)])
        with recorder, _Functions():
            output, new_states = step(*[[fake for fake, _ in group] for group in given[:3]])
    if not isinstance(output, Tensor):
        raise Obstacle(f"the step's output is a {type(output).__name__}, not a tensor")
    _forbid_custom_gradients([output, *new_states], own)
    values = [value for group in given for _, value in group]
    results = [recorder.value_of(each) for each in (output, *new_states)]
    recorder.known.clear()  # the fake graph holds the parameters' accumulators, and they remember the current stream
    for value in in_order(results, lambda each: each.operands):  # only now: autograd reads views for its own ends
        if value.fault or value.name == "as_strided":
            raise Obstacle(value.fault or f"{value.operator} is not fused")
    return Recording(values, results[0], results[1:])
