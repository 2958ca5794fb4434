"""Shared memory by byte address, in PTX.

Two buffers that take turns need one barrier a step: whoever writes a buffer has passed the barrier that all of its
last readers had to reach. Triton cannot see that a step's buffer is not the last step's, and would add a second.
It does not see these accesses at all, so between `reserve` and `release` no operation of its own may use shared memory.

An instruction covers PACK elements that follow each other in a thread's registers, and uses the first one's address.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton_internals import barrier, keep_alive


@gluon.constexpr_function
def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@gluon.jit
def start() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)


@gluon.jit
def reserve(BYTES: gl.constexpr, BESIDES: gl.constexpr, BEFORE: gl.constexpr) -> gl.tuple:
    """Allocations for `release`, and the addresses of two buffers of BYTES each.

    BESIDES more bytes follow them, and at least BEFORE lie between `start` and them.
    """
    SKIPPED: gl.constexpr = (BEFORE + 127) // 128 * 128
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    allocations = (gl.allocate_shared_memory(gl.int8, (_power_of_two(2 * BYTES),), flat),)
    if BESIDES + SKIPPED > 0:
        allocations += (gl.allocate_shared_memory(gl.int8, (_power_of_two(BESIDES + SKIPPED),), flat),)
    barrier()  # slower warps may still be converting the weights in the same memory
    first = start() + SKIPPED
    return allocations, first, first + BYTES


@gluon.jit
def release(allocations: gl.tuple) -> None:
    for k in gl.static_range(len(allocations)):
        keep_alive(allocations[k])


@gluon.constexpr_function
def _access(instruction: str, words: int, first: int, address: int, offset: int) -> str:
    registers, at = ", ".join(f"${first + k}" for k in range(words)), f"[${address} + {offset}]"
    if instruction == "ldmatrix":
        return f"ldmatrix.sync.aligned.m8n8.x{words}.shared.b16 {{{registers}}}, {at};"
    kind = f"{instruction}.shared{f'.v{words}' if words > 1 else ''}.b32"
    return f"{kind} {{{registers}}}, {at};" if instruction == "ld" else f"{kind} {at}, {{{registers}}};"


@gluon.constexpr_function
def _words(outputs: int, inputs: int) -> str:
    return ",".join(["=r"] * outputs + ["r"] * inputs)


@gluon.constexpr_function
def repeated(dtype: gl.dtype, count: int) -> tuple[gl.dtype, ...]:
    return (dtype,) * count


@gluon.jit
def load_floats(at: gl.tensor, OFFSET: gl.constexpr, PACK: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(
        _access("ld", PACK, 0, PACK, OFFSET), _words(PACK, PACK), [at], gl.float32, False, PACK
    )


@gluon.jit
def load_integers(at: gl.tensor, OFFSET: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    """For each address the COUNT integers from there on, as COUNT tensors."""
    return gl.inline_asm_elementwise(
        _access("ld", COUNT, 0, COUNT, OFFSET), _words(COUNT, 1), [at], repeated(gl.int32, COUNT), False, 1
    )


@gluon.jit
def load_right_operands(at: gl.tensor, OFFSET: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    """Two [16, 8] operands. Lane n gives the address of eight values of column n % 8, from depth n // 8 * 8 on."""
    return gl.inline_asm_elementwise(
        _access("ldmatrix", 4, 0, 4, OFFSET), _words(4, 4), [at], repeated(dtype, 2), False, 4
    )


@gluon.jit
def load_halves(at: gl.tensor, OFFSET: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Eight 16-bit values at a time."""
    ptx: gl.constexpr = _access("ld", 4, 0, 4, OFFSET)
    return gl.inline_asm_elementwise(ptx, _words(4, 8), [at], repeated(dtype, 1), False, 8)[0]


@gluon.jit
def store(at: gl.tensor, OFFSET: gl.constexpr, values: gl.tensor, PACK: gl.constexpr) -> None:
    """The instruction must have a result, which nothing reads."""
    WORDS: gl.constexpr = PACK * values.dtype.primitive_bitwidth // 32
    if WORDS == 0:
        gl.inline_asm_elementwise("st.shared.b16 [$1], $2;", "=r,r,h", [at + OFFSET, values], gl.int32, False, 1)
    else:
        ptx: gl.constexpr = _access("st", WORDS, 2 * PACK, PACK, OFFSET)
        gl.inline_asm_elementwise(ptx, _words(PACK, PACK + WORDS), [at, values], gl.int32, False, PACK)
