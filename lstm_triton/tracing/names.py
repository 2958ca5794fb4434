"""What a function's code can refer to by name."""

import dis
import sys
from types import CodeType, FunctionType

_LIBRARIES = {"torch", "numpy", "triton", "lstm_triton", "typing_extensions", *sys.stdlib_module_names}
_TAKE_A_NAME = {"getattr", "hasattr", "globals", "vars", "__dict__"}


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _with_inner(code: CodeType) -> list[CodeType]:
    return [code, *[inner for each in code.co_consts if isinstance(each, CodeType) for inner in _with_inner(each)]]


def names_in(function: FunctionType) -> list[str]:
    """Of variables and attributes."""
    names: list[str] = []
    for code in _with_inner(function.__code__):
        names += code.co_names
        if _TAKE_A_NAME.intersection(code.co_names):
            names += [each for each in code.co_consts if isinstance(each, str)]
    return names


def names_behind(kind: type, names: set[str]) -> set[str]:
    """Those names, and all that the class's methods and properties of those names lead to."""
    found, waiting = set(names), [*names, "__call__", "__getitem__", "__contains__"]
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    while waiting:
        member = members.get(waiting.pop())
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            waiting += (new := set(names_in(function)) - found)
            found |= new
    return found


def _packages(name: str) -> list[str]:
    """For "a.b", that and "a"."""
    return [name.rsplit(".", count)[0] for count in range(name.count(".") + 1)]


def imports_of(function: FunctionType) -> list[str]:
    """The modules outside the libraries that an import in its body may mean, be it absolute or relative."""
    codes = [each for each in _with_inner(function.__code__) if dis.opmap["IMPORT_NAME"] in each.co_code[::2]]
    names = [each.argval for code in codes for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    starts = ["", *_packages(function.__globals__.get("__package__") or "")]
    meant = [each for name in names for start in starts for each in _packages(f"{start}.{name}".strip("."))]
    return [each for each in dict.fromkeys(meant) if each and not is_library(each)]
