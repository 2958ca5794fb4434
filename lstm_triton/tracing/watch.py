"""All the Python state that a cell can read: its attributes, its submodules', and its functions' globals and closures.

A trace holds for one `fingerprint`. Tensors are no part of that, since every call reads them anew.
"""

import ctypes
import logging
import os
import random
import sys
import threading
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from multiprocessing.sharedctypes import SynchronizedBase
from operator import is_
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..torch_internals import GLOBAL_MODULE_HOOKS, MODULE_HOOKS, MODULE_MEMBERS, PARAMETRIZE_STATE
from .caches import CachedFunction, cached_parametrizations, tensors_in
from .names import imports_of, is_library, names_behind, names_in
from .values import Obstacle

MOST_OBJECTS = 20_000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device, numpy.generic)
_CHANGE_WHEN_READ = (Iterator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_MAKE_A_GENERATOR = {"default_rng", "SystemRandom"}  # one that the step makes for itself has no state to watch
_READ_THE_ENVIRONMENT = {"environ", "getenv"}
_NAMESPACES = (nn.Module, SimpleNamespace, Namespace, threading.local, UserDict, UserList, ChainMap)
_CONTAINERS = (dict, MappingProxyType, tuple, frozenset, list, set, deque)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_NEVER_READ_BY_A_STEP = {"__init__", "__dict__", "__weakref__", "__doc__", "__annotations__", "__slotnames__"}


class _Variables:
    """Some of a scope's variables, as they are now."""

    def __init__(self, scope: Any, names: Iterable[str]) -> None:
        self.scope, self.names = scope, [name for name in dict.fromkeys(names) if name in scope]

    def __iter__(self) -> Iterator[Any]:
        return map(self.scope.get, self.names)


class _Absent:
    """Whether a scope still has none of the variables that it lacked."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope, self.names = scope, set[str]()

    def __iter__(self) -> Iterator[bool]:
        return iter((self.scope.keys().isdisjoint(self.names),))


class _Attributes:
    """Likewise for what has no dictionary: a closure's cell, or an object with slots."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner, self.names = owner, list(names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self.owner, name, None) for name in self.names)


class _Classes(list[Any]):
    """Those of some objects, which `convert` and parametrizations change."""

    def __iter__(self) -> Iterator[type]:
        return map(type, super().__iter__())


class _Imported(list[Any]):
    """The modules of these names, or None for one that is not loaded."""

    def __iter__(self) -> Iterator[Any]:
        return map(sys.modules.get, super().__iter__())


def _random_states() -> tuple[Any, ...]:
    name, key, *rest = numpy.random.get_state()
    return random.getstate(), (name, numpy.asarray(key).tolist(), *rest)


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Snapshot:
    def __init__(self, root: Any) -> None:
        self.root, self.obstacle = root, ""
        self.tensors: list[Tensor] = []
        self.labels: list[str] = []
        self.opaque: list[Any] = []  # in the fingerprint by their ids, so whoever keeps that must keep these
        self._classes = _Classes()
        self._views: list[Iterable[Any]] = [self._classes]  # each follows its container
        self._containers: list[Any] = []
        self._arrays: list[tuple[numpy.ndarray, bytes]] = []
        self._members: list[tuple[str, Any]] = []  # of classes, and not visited yet
        self._scopes: list[tuple[dict[str, Any], set[str], str]] = []  # each with its visited names and its label
        self._of_libraries: list[tuple[Any, set[str], str]] = []  # objects, likewise
        self._absent: dict[int, _Absent] = {}  # by the scope's id
        self._caches: list[Any] = []
        self._names = {"forward"}
        self._tokens: list[Any] = []
        self._visited: dict[int, tuple[int, Any]] = {}
        try:
            self._visit(root, "")
            while self._visit_named_members() or self._visit_named_attributes():
                pass  # each may find more code, which names more
            self._views += (*self._absent.values(), _Variables(*PARAMETRIZE_STATE))
            self._forbid_hooks(GLOBAL_MODULE_HOOKS, "every module")
        except (Obstacle, RecursionError):
            self.obstacle = f"the cell refers to more than {MOST_OBJECTS:,} Python objects, too many to watch"
        self.fingerprint = (self.obstacle, *self._tokens)
        self._seen = list(chain.from_iterable(self._views))

    @property
    def identities(self) -> Iterable[int]:
        return self._visited.keys()

    def is_current(self) -> bool:
        now = list(chain.from_iterable(self._views))
        if self._arrays and any([array.tobytes() != content for array, content in self._arrays]):
            return False
        return len(now) == len(self._seen) and all(map(is_, now, self._seen))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes what a traced step does to Python's state, and raises: the loop would have done it at every step."""
        contents = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in self._containers]
        variables = [(each, list(each)) for each in self._views if isinstance(each, _Variables | _Attributes)]
        generators = _random_states() if "random" in self._names else ()  # or another thread's draws would count
        cached = [(each, tensors_in(each)) for each in self._caches]
        try:
            yield
        finally:
            filled = [each for each, before in cached if tensors_in(each) - before]
            for each in filled:
                each.cache_clear()
            if drew := generators and generators != _random_states():
                random.setstate(generators[0])
                numpy.random.set_state(generators[1])
            if changed := not self.is_current():
                self._restore(contents, variables)
        if drew:
            raise Obstacle("the cell draws random numbers outside PyTorch")
        if filled:
            raise Obstacle("the cell keeps a tensor in a cache of functools: keep it in a buffer")
        if changed:
            raise Obstacle("the cell changes an attribute or a variable when it runs")

    def _restore(self, contents: list[tuple[Any, Any]], variables: list[tuple[Any, list[Any]]]) -> None:
        for container, before in contents:
            if list(map(id, _content(container))) != list(map(id, _content(before))):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
        for view, values in variables:
            for name, now, before in zip(view.names, list(view), values, strict=True):
                if now is not before and isinstance(view, _Variables):
                    view.scope[name] = before
                elif now is not before:
                    setattr(view.owner, name, before)
        for absent in self._absent.values():
            for name in absent.names.intersection(absent.scope):
                del absent.scope[name]
        for array, content in self._arrays:
            if array.tobytes() != content:
                array[...] = numpy.frombuffer(content, array.dtype).reshape(array.shape)

    def _forbid_hooks(self, hooks: Iterable[dict[Any, Any]], owner: str) -> None:
        for each in hooks:
            self._views.append(each)
            if each:
                self.obstacle = f"{owner} has a hook, which must run at every step"

    def _visit_all(self, names: Iterable[Any], values: Iterable[Any], label: str) -> None:
        for name, value in zip(names, values, strict=True):
            self._tokens.append(name)
            self._visit(value, f"{label}.{name}".lstrip("."))
        self._tokens.append(None)

    def _visit_view(self, view: _Variables | _Attributes, label: str) -> None:
        if view.names:
            self._views.append(view)
            self._visit_all(view.names, view, label)

    def _watch_for_new(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        self._absent.setdefault(id(scope), _Absent(scope)).names.update(set(names).difference(scope))

    def _visit_dict(self, mapping: Mapping[Any, Any], label: str, left_out: Any = ()) -> None:
        self._views += (mapping.keys(), mapping.values())
        if isinstance(mapping, dict):
            self._containers.append(mapping)
        names = [name for name in mapping if name not in left_out]
        self._visit_all(names, [mapping[name] for name in names], label)

    def _visit_container(self, value: Any, label: str) -> None:
        if isinstance(value, Mapping):
            self._visit_dict(value, label)
        else:
            if not isinstance(value, tuple | frozenset):
                self._views.append(value)
                self._containers.append(value)
            self._visit_all(range(len(value)), value, label)
        if not is_library(type(value).__module__):  # a subclass has methods and attributes too
            self._visit_object(value, label)

    def _visit_function(self, function: FunctionType, label: str) -> None:
        names = names_in(function)
        for name in _MAKE_A_GENERATOR.intersection(names):
            self.obstacle = f"{function.__name__} names {name}, which draws random numbers outside PyTorch"
        self._tokens.append(function.__code__)
        self._names.update(names)
        self._visit((function.__defaults__, function.__kwdefaults__), "")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and "empty" not in repr(cell):
                self._visit_view(_Attributes(cell, ["cell_contents"]), name)
        self._visit_view(_Variables(function.__globals__, names), "")
        self._watch_for_new(function.__globals__, names)
        if _READ_THE_ENVIRONMENT.intersection(names):
            self._visit(os.environ, "environ")
        if imports := imports_of(function):
            self._views.append(modules := _Imported(imports))
            self._visit_all(imports, modules, "")
        self._watch_named_attributes(function, label)

    def _watch_named_attributes(self, owner: Any, label: str) -> None:
        self._views.append(vars(owner).keys())
        self._scopes.append((vars(owner), set(), label))

    def _visit_named_attributes(self) -> bool:
        """Of a Python module, a function, a tensor or a library's object. Returns whether there were any more."""
        found, scopes = False, [(*each, self._names) for each in self._scopes]
        for owner, visited, label in self._of_libraries:
            # Logging changes no result, and a logger's methods lead to every stream and every other logger.
            read = self._names if isinstance(owner, logging.Logger) else names_behind(type(owner), self._names)
            self._watch_for_new(vars(owner), self._names)
            scopes.append((vars(owner), visited, label, read))
        for scope, visited, label, read in scopes:
            if names := sorted((scope.keys() & read) - visited):
                visited.update(names)
                self._visit_view(_Variables(scope, names), label)
                found = True
        return found

    def _visit_class(self, kind: type) -> None:
        self._tokens.append(kind)
        for base in kind.__mro__:
            if not is_library(base.__module__):
                self._views.append(vars(base).values())
                members = [pair for pair in vars(base).items() if pair[0] not in _NEVER_READ_BY_A_STEP]
                self._members += [pair for pair in members if not isinstance(pair[1], _PLAIN)]
                self._tokens += [(name, repr(each)) for name, each in members if isinstance(each, _PLAIN)]

    def _visit_named_members(self) -> bool:
        """Of a class's methods and objects, only those that some code can name: the rest may lead through a library."""
        if named := [pair for pair in self._members if {pair[0], "getattr"} & self._names or pair[0][:2] == "__"]:
            self._members = [pair for pair in self._members if pair[0] not in dict(named)]
            self._visit_all([name for name, _ in named], [member for _, member in named], "")
        return bool(named)

    def _visit_module(self, module: nn.Module, label: str) -> None:
        owner = f"the cell's {label}" if label else "the cell"
        if isinstance(module, torch.jit.ScriptModule):
            self.obstacle = f"{owner} is a TorchScript module, whose attributes cannot be watched"
            return
        self._forbid_hooks([vars(module)[name] for name in MODULE_HOOKS], owner)
        self._visit_dict(vars(module), label, _BOOKKEEPING)
        for name in MODULE_MEMBERS:
            self._visit_dict(vars(module)[name], label)
        if cached := cached_parametrizations(module):
            self._visit_all(cached, cached.values(), label)

    def _visit_object(self, value: Any, label: str) -> None:
        self._classes.append(value)
        self._visit(type(value), "")
        if isinstance(value, nn.Module):
            self._visit_module(value, label)
        elif hasattr(value, "__dict__"):
            self._visit_dict(vars(value), label)
        members = [pair for base in type(value).__mro__[:-1] for pair in vars(base).items()]
        slots = [name for name, each in members if isinstance(each, MemberDescriptorType) and name[:2] != "__"]
        self._visit_view(_Attributes(value, slots), label)

    def _visit_opaque(self, value: Any, label: str) -> None:
        """An object of a library's class."""
        self._names.update(["random"] * (value is random or value is numpy.random))
        self._tokens.append(id(value))
        self.opaque.append(value)
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._watch_named_attributes(value, label)
        elif isinstance(value, CachedFunction):
            self._caches.append(value)
            self._visit(value.__wrapped__, label)
        elif isinstance(value, BuiltinMethodType):
            if isinstance(value.__self__, _CONTAINERS):
                self._visit(value.__self__, label)
        elif hasattr(value, "__dict__"):  # it may gain attributes for its own ends, so only named ones are watched
            self._of_libraries.append((value, set(), label))

    def _visit(self, value: Any, label: str) -> None:
        if len(self._tokens) > 2 * MOST_OBJECTS:
            raise Obstacle
        if isinstance(value, _PLAIN):
            self._tokens.append(repr(value))
            return
        if id(value) in self._visited:
            self._tokens.append(self._visited[id(value)][0])
            return
        self._visited[id(value)] = len(self._visited), value
        self._tokens.append(type(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.labels.append(label)
            self._watch_named_attributes(value, label)
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value, label)
        elif isinstance(value, SynchronizedBase):
            self._visit(value.get_obj(), label)
        elif isinstance(value, ctypes._SimpleCData | ctypes.Array):
            self._visit(numpy.frombuffer(memoryview(value), numpy.uint8), label)
        elif isinstance(value, numpy.ndarray):
            self._arrays.append((value, value.tobytes()))
            self._tokens += (value.shape, value.dtype, self._arrays[-1][1])
        elif isinstance(value.__self__ if isinstance(value, BuiltinMethodType) else value, _CHANGE_WHEN_READ):
            self.obstacle = f"the cell refers to {label or 'a generator'}, which changes when it is read"
        elif isinstance(value, weakref.ref):
            self._visit(value(), label)
        elif isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__")):
            self._visit_function(value, label)
        elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
            self._visit(value.__wrapped__, label)
        elif isinstance(value, MethodType):
            self._names.add(getattr(value.__func__, "__name__", ""))
            self._visit((value.__func__, value.__self__), label)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), label)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__, label)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, _NAMESPACES) or not is_library(type(value).__module__):
            self._visit_object(value, label)
        else:
            self._visit_opaque(value, label)
