"""Waiting for values that another block of the same launch has yet to write.

Their buffer starts full of blanks, and each value is written once. So a value that is not a blank is final, whichever
cache it came from, and the writer needs no fence and no flag. A blank is a signalling NaN: arithmetic never gives one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..several_blocks.mailboxes import TRIES
from ..shared_memory import repeated


@gluon.constexpr_function
def blank_word(is_float16: bool) -> int:
    """One blank in float32, or two in 16 bits. Its lowest bit is clear, so it also stands for an empty mailbox."""
    return 0x7C027C02 if is_float16 else 0x7F827F82


@gluon.constexpr_function
def _wait_ptx(stored: gl.dtype, held: gl.dtype, count: int, stride: int, tries: int) -> str:
    """Operands: the results, the address, whether to wait, and the values. 16 bits may be held in a register of 32."""
    size, bits, values = stored.primitive_bitwidth, held.primitive_bitwidth, range(count)
    blank, address, waits = blank_word(stored == gl.float16) % (1 << size), f"${count}", f"${count + 1}"
    is_blank = [f"setp.eq.b{bits} p, v{k}, {blank};" for k in values]
    loads = [f"@p ld.volatile.global.u{size} v{k}, [{address}+{k * stride * size // 8}];" for k in values]
    return (
        f"{{ .reg .b32 tries; .reg .b{bits} v<{count}>; .reg .pred p, late; mov.b32 tries, 0;\n"
        + "".join(f"mov.b{bits} v{k}, ${count + 2 + k}; " for k in values)
        + f"\nagain: setp.eq.b{bits} late, v0, {blank};\n"
        + "".join(f"{test} or.pred late, late, p;\n" for test in is_blank[1:])
        + "vote.sync.any.pred late, late, 0xFFFFFFFF; @!late bra.uni arrived;\n"
        + f"setp.eq.b32 p, {waits}, 0; @p bra.uni arrived;\n"
        + "".join(f"{test} {load}\n" for test, load in zip(is_blank, loads, strict=True))
        + f"add.u32 tries, tries, 1; setp.eq.u32 p, tries, {tries}; @p trap; bra.uni again;\narrived: "
        + "".join(f"mov.b{bits} ${k}, v{k}; " for k in values)
        + "}"
    )


@gluon.constexpr_function
def _constraints(dtype: gl.dtype, count: int) -> str:
    kind = "r" if dtype.primitive_bitwidth == 32 else "h"
    return ",".join([f"={kind}"] * count + ["l", "r"] + [kind] * count)


@gluon.jit
def without_blanks(loaded: gl.tuple, at: gl.tensor, STRIDE: gl.constexpr) -> gl.tuple:
    """`loaded[k]` came from `at + k * STRIDE`. Each blank is loaded again until it has been written.

    The grid's first row has its input before the launch. That may be the user's, in which any bits are a value.
    """
    COUNT: gl.constexpr = len(loaded)
    dtype: gl.constexpr = loaded[0].dtype
    asm: gl.constexpr = _wait_ptx(at.dtype.element_ty, dtype, COUNT, STRIDE, TRIES)
    operands = (at.to(gl.int64), gl.program_id(1)) + loaded
    return gl.inline_asm_elementwise(asm, _constraints(dtype, COUNT), operands, repeated(dtype, COUNT), False, 1)
