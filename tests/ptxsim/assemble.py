"""Parsed PTX to a table of integers. An instruction or modifier that is not simulated is refused here."""

import re
import struct
from dataclasses import dataclass

import numpy as np

from . import isa
from .isa import TYPES, Op
from .parse import Instruction, Operand, Program

_BITWISE = {"and": Op.bitand, "or": Op.bitor, "xor": Op.bitxor, "not": Op.bitnot}
_ARITHMETIC = "selp lop3 prmt shl shr bfe bfi popc add sub mul mad div rem neg abs min max copysign"
_PLAIN = {name: Op[name] for name in f"{_ARITHMETIC} ex2 lg2 tanh sqrt rsqrt rcp".split()} | _BITWISE | {"fma": Op.mad}
_HARMLESS = {"rn", "lo", "ftz", "approx", "full"}
_UNSIGNED_TESTS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


@dataclass
class Binary:
    program: Program
    code: np.ndarray  # [instructions, isa.COLUMNS]
    slots: dict[str, int]  # register, literal or parameter name to its row in a warp's registers
    initial: np.ndarray  # each slot's first value


@dataclass
class _Encoded:
    op: Op
    targets: list[str]
    sources: list[str]
    type: int = 0
    source_type: int = 0
    mode: int = 0
    offset: int = 0


def _names(*operands: Operand) -> list[str]:
    return [name for each in operands for name in (each if isinstance(each, list) else each.split("|"))]


def _address(operand: Operand) -> tuple[str, int]:
    base, offset = re.fullmatch(r"\[([^+]+)\+?(.*)\]", str(operand)).groups()
    return base, int(offset or "0", 0)


def _literal(name: str) -> int:
    if name.startswith("global_smem"):
        return int(name.removeprefix("global_smem") or 0)
    if name[:2].lower() in ("0f", "0d"):
        return int(name[2:], 16)
    if not re.match(r"-?\d", name):
        return isa.POISON
    if "." in name:
        return struct.unpack("I", struct.pack("f", float(name)))[0]
    return int(name.rstrip("U"), 0) % 2**64


def _control(ins: Instruction, labels: dict[str, int]) -> _Encoded | None:
    if ins.opcode == "bra":
        return _Encoded(Op.bra, [], [], offset=labels[ins.operands[0]])
    if ins.opcode in ("fence", "membar", "nanosleep", "prefetch") or "warp" in ins.modifiers:
        return _Encoded(Op.nothing, [], [])
    if ins.opcode == "barrier" and "cluster" in ins.modifiers:  # a warp counts as arrived only once it waits
        return _Encoded(Op.bar if "wait" in ins.modifiers else Op.nothing, [], [], mode=1)
    if ins.opcode in ("bar", "barrier") and ins.operands == ["0"]:
        return _Encoded(Op.bar, [], [])
    op = {"ret": Op.exit, "exit": Op.exit, "trap": Op.trap}.get(ins.opcode)
    return op and _Encoded(op, [], [])


def _cluster(ins: Instruction) -> _Encoded | None:
    mods, operands = set(ins.modifiers), ins.operands
    if ins.opcode == "mapa":
        return _Encoded(Op.mapa, _names(operands[0]), _names(*operands[1:]))
    if ins.opcode == "st" and {"async", "b32"} <= mods:
        (base, offset), (barrier, _) = _address(operands[0]), _address(operands[2])
        return _Encoded(Op.st_async, [], [base, barrier, *_names(operands[1])], offset=offset)
    kinds = {"init": Op.mbarrier_init, "expect_tx": Op.mbarrier_expect, "parity": Op.mbarrier_wait}
    if ins.opcode != "mbarrier" or not (kind := mods & kinds.keys()):
        return None
    base, offset = _address(operands[-2])
    return _Encoded(kinds[kind.pop()], _names(*operands[:-2]), [base, *_names(operands[-1])], offset=offset)


def _memory(ins: Instruction) -> _Encoded | None:
    mods, operands = set(ins.modifiers), ins.operands
    if ins.opcode == "wgmma" and "mma_async" not in mods:  # each finishes at once, so there is nothing to wait for
        return _Encoded(Op.nothing, [], [])
    if ins.opcode == "wgmma" and "tf32" in mods and operands[4:] == ["1", "1"] and isinstance(operands[1], str):
        return _Encoded(Op.wgmma, _names(operands[0]), _names(*operands[1:4]), TYPES["tf32"])
    if ins.opcode == "cp" and "bulk" not in mods:
        if "commit_group" in mods:
            return _Encoded(Op.cp_commit, [], [])
        if mods & {"wait_group", "wait_all"}:
            return _Encoded(Op.cp_wait, [], [], mode=int(operands[0], 0) if operands else -1)
        (target, target_offset), (source, offset) = _address(operands[0]), _address(operands[1])
        sources = [source, target, str(target_offset), operands[min(3, len(operands) - 1)]]
        return _Encoded(Op.cp_async, [], sources, mode=int(operands[2], 0), offset=offset)
    if ins.opcode not in ("ld", "st", "ldmatrix", "stmatrix") or "local" in mods:
        return None
    loads, kind = ins.opcode.startswith("ld"), TYPES[ins.modifiers[-1]]
    values, (base, offset) = _names(operands[not loads]), _address(operands[loads])
    if "param" in mods and base.startswith("%") and not offset:
        return _Encoded(Op.parameter, values, [base], kind)
    if "param" in mods:
        return _Encoded(Op.cvt, values, [base], 64, kind & ~isa.FLOAT)
    if ins.opcode.endswith("matrix"):
        mode = "trans" in mods
    elif any(mod.startswith("shared") for mod in mods):
        mode = isa.Space.shared
    else:
        mode = isa.Space.polled if mods & {"volatile", "relaxed", "acquire"} else isa.Space.plain
    targets, sources = (values, [base]) if loads else ([], [base, *values])
    return _Encoded(Op[ins.opcode], targets, sources, kind, mode=mode, offset=offset)


def _atomic(ins: Instruction) -> _Encoded | None:
    if ins.opcode not in ("atom", "red") or any(mod.startswith("shared") for mod in ins.modifiers):
        return None
    modes = [each for each in isa.Atomic if each.name.rstrip("_") in ins.modifiers]
    kind = next(TYPES[mod] for mod in ins.modifiers if mod in TYPES)
    if not modes or kind & isa.PAIR or (kind & isa.FLOAT and modes[0] != isa.Atomic.add):
        return None
    returns = ins.opcode == "atom"
    base, offset = _address(ins.operands[returns])
    targets, values = _names(*ins.operands[:returns]), _names(*ins.operands[returns + 1 :])
    return _Encoded(Op.atom, targets, [base, *values], kind, mode=modes[0], offset=offset)


def _computation(ins: Instruction) -> _Encoded | None:
    name, types = ins.opcode, [TYPES[mod] for mod in ins.modifiers if mod in TYPES]
    mods = [mod for mod in ins.modifiers if mod not in TYPES]
    targets, sources = _names(*ins.operands[:1]), _names(*ins.operands[1:])
    rest = set(mods) - _HARMLESS

    if not types:
        return None

    def encoded(op: Op, mode: int = 0, offset: int = 0) -> _Encoded:
        return _Encoded(op, targets, sources, types[0], types[-1], mode, offset)

    if name in ("mov", "cvta"):
        return encoded(Op.unpack if len(targets) > 1 else Op.pack if len(sources) > 1 else Op.mov)
    if name in ("setp", "set"):
        test, join = _UNSIGNED_TESTS.get(mods[0], mods[0]), 0
        if len(sources) == 3:
            join = -_BITWISE[mods[1]] if sources[2].startswith("!") else _BITWISE[mods[1]]
            sources[2] = sources[2].lstrip("!")
        return encoded(Op[name], isa.Test[test.removesuffix("u")] + isa.UNORDERED * test.endswith("u"), join)
    if name == "cvt" and len(rounding := rest - {"satfinite"}) <= 1 and rounding <= set(isa.Rounding.__members__):
        return encoded(Op.cvt, isa.Rounding[rounding.pop() if rounding else "rn"], isa.FINITE * ("satfinite" in rest))
    if name in ("mul", "mad") and rest in ({"wide"}, {"hi"}):
        sources += ["0"] * (name == "mul")
        return encoded(Op[f"mad_{rest.pop()}"])
    if name in ("min", "max") and rest == {"NaN"}:
        return encoded(Op[f"{name}_nan"])
    if name in ("min", "max") and rest == {"relu"} and types == [TYPES["s32"]]:
        return encoded(Op[name], isa.FLUSH)
    if name == "shf" and "wrap" in mods:
        return encoded(Op[f"shf_{mods[0]}"])
    if name in ("shfl", "vote"):
        return encoded(Op[name], {"shfl": isa.Shuffle, "vote": isa.Vote}[name][mods[1]])
    if name == "redux" and not types[0] & isa.FLOAT:
        return encoded(Op.redux, _PLAIN[mods[1]])
    if name == "movmatrix":
        return encoded(Op.movmatrix)
    if name == "mma" and {"m16n8k16", "m16n8k8"} & set(mods) and types[0] == isa.F32:
        return _Encoded(Op.mma, targets, sources, types[1])
    if name in _PLAIN and not rest:
        return encoded(_PLAIN[name], isa.FLUSH * ("ftz" in mods))
    return None


def assemble(program: Program) -> Binary:
    slots: dict[str, int] = {"": 0}  # so that a guard's sign can say whether it is negated
    parameters = {name: slots.setdefault(name, len(slots)) for _, name in program.params}
    code = np.zeros((len(program.instructions) + 1, isa.COLUMNS), np.int64)
    code[-1, isa.OPCODE] = Op.exit
    for row, ins in zip(code, program.instructions, strict=False):
        e = _control(ins, program.labels) or _cluster(ins) or _memory(ins) or _atomic(ins) or _computation(ins)
        if not e or any(name.startswith("!") for name in e.sources):
            raise NotImplementedError(f"the simulator lacks `{ins.text}` ({ins.source_line})")
        if e.op == Op.mov:  # a parameter's address is its slot
            e.sources = [str(parameters.get(name, name)) for name in e.sources]
        guard = slots.setdefault(ins.guard.lstrip("!"), len(slots)) * (-1) ** (ins.guard[0] == "!") if ins.guard else 0
        operands = [slots.setdefault(name, len(slots)) for name in e.targets + e.sources]
        fields = [e.op, guard, e.type, e.source_type, e.mode, len(e.targets), len(e.sources), e.offset, *operands]
        row[: len(fields)] = fields
    return Binary(program, code, slots, np.array([_literal(name) for name in slots], np.uint64).view(np.int64))
