"""Blocks that share a layer pass values through L2, with no barrier and no fence.

A mailbox has two slots and starts as zeros. Message n goes to slot n % 2, and the lowest bit of each of its 32-bit
words is a tag that flips every time the slot is reused. A reader spins until all its words carry the tag it expects,
so each word vouches for itself and no value, NaN included, can stall the exchange. A word holds one float32.

A slot is never overwritten early: a block sends message n + 2 only after it has received message n + 1 from every
other block, and they sent that only after reading message n. So sends and receives must strictly alternate, and the
launch must be cooperative.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

CHUNK_VALUES = gl.constexpr(1024)  # one load of four values for each of 256 threads
TRIES = gl.constexpr(1 << 26)  # tens of seconds; then the kernel traps, where it would otherwise hang


class Inbox(NamedTuple):
    """A thread's share of one message."""

    at: gl.tensor  # into the first chunk, with four adjacent values for each thread
    wanted: gl.tensor  # how many chunks have something there; the rest read as zeros
    tag: gl.tensor


@gluon.constexpr_function
def _load(words: list[str], address: str, offset: int) -> str:
    return f"ld.relaxed.gpu.global.v{len(words)}.b32 {{{', '.join(words)}}}, [{address}+{offset}];"


@gluon.constexpr_function
def _peek_ptx(chunks: int, width: int, stride: int) -> str:
    """Operands: `width` results for each chunk, then four each of the address, the tag and `wanted`."""
    address, tag, wanted = (f"${width * chunks + 4 * k}" for k in range(3))
    code = ""
    for c in range(chunks):
        words = [f"w{width * c + k}" for k in range(width)]
        code += "".join(f"mov.b32 {w}, {tag}; " for w in words)
        code += f"setp.gt.s32 p, {wanted}, {c}; @p {_load(words, address, stride * c)}\n"
    results = "".join(f"mov.b32 ${k}, w{k}; " for k in range(width * chunks))
    return f"{{ .reg .pred p; .reg .b32 w<{width * chunks}>;\n{code}{results}}}"


@gluon.constexpr_function
def _await_ptx(chunks: int, width: int, stride: int, tries: int) -> str:
    """Operands: `width` results for each chunk, four each of the address and the tag, then the peeked words."""
    count = width * chunks
    address, tag = f"${count}", f"${count + 4}"
    tests, loads = "", ""
    for c in range(chunks):
        words = [f"w{width * c + k}" for k in range(width)]
        # 0x7E is (x ^ z) | (y ^ z), and 0xA8 is (x | y) & z
        tests += f"lop3.b32 s, {words[0]}, {words[1]}, {tag}, 0x7E; lop3.b32 t, {words[-2]}, {words[-1]}, {tag}, 0x7E; "
        tests += f"lop3.b32 t, s, t, 1, 0xA8; setp.ne.b32 late{c}, t, 0; or.b32 missing, missing, t;\n"
        loads += f"@late{c} {_load(words, address, stride * c)}\n"
    return (
        f"{{ .reg .b32 s, t, missing, tries, w<{count}>; .reg .pred p, late<{chunks}>; mov.b32 tries, 0;\n"
        + "".join(f"mov.b32 w{k}, ${count + 8 + k}; " for k in range(count))
        + f"\nagain: mov.b32 missing, 0;\n{tests}"
        + "setp.eq.b32 p, missing, 0; vote.sync.all.pred p, p, 0xFFFFFFFF; @p bra.uni arrived;\n"
        + f"{loads}add.u32 tries, tries, 1; setp.eq.u32 p, tries, {tries}; @p trap; bra.uni again;\narrived: "
        + "".join(f"and.b32 ${k}, w{k}, 0xFFFFFFFE; " for k in range(count))
        + "}"
    )


@gluon.constexpr_function
def _send_ptx(vector: int, width: int) -> str:
    """Operands: `vector` each of an unused result, the address, whether to send and the tag, then `width` words."""
    tagged = "".join(f"lop3.b32 w{k}, ${4 * vector + k}, 0xFFFFFFFE, ${3 * vector}, 0xEA; " for k in range(width))
    words = ", ".join(f"w{k}" for k in range(width))
    store = f"st.relaxed.gpu.global{f'.v{width}' if width > 1 else ''}.b32 [${vector}], {{{words}}};"
    return f"{{ .reg .pred p; .reg .b32 w<{width}>; {tagged}setp.ne.b32 p, ${2 * vector}, 0; @p {store} }}"


@gluon.constexpr_function
def constraints(results: int, addresses: int, words: int) -> str:
    return ",".join(["=r"] * results + ["l"] * addresses + ["r"] * words)


@gluon.jit
def _tag(message: gl.tensor) -> gl.tensor:
    return (~message >> 1) & 1


@gluon.jit
def slot(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, VALUES: gl.constexpr) -> gl.tensor:
    return mailboxes + (2 * mailbox + (message & 1)) * VALUES


@gluon.jit
def send(at: gl.tensor, values: gl.tensor, mask: gl.tensor, message: gl.tensor, VECTOR: gl.constexpr) -> None:
    """Each VECTOR of a thread's float32 values must be adjacent in memory, aligned, and masked alike."""
    dtype: gl.constexpr = at.dtype.element_ty
    width: gl.constexpr = VECTOR * dtype.primitive_bitwidth // 32
    operands = [at.to(gl.int64), mask.to(gl.int32), _tag(message), values]
    asm: gl.constexpr = _send_ptx(VECTOR, width)
    gl.inline_asm_elementwise(asm, constraints(VECTOR, VECTOR, 2 * VECTOR + width), operands, gl.int32, False, VECTOR)


@gluon.jit
def open_inbox(at: gl.tensor, wanted: gl.tensor, message: gl.tensor) -> Inbox:
    return Inbox(at, wanted, _tag(message))


@gluon.jit
def peek(inbox: Inbox, CHUNKS: gl.constexpr) -> gl.tuple:
    """Start reading a message, which may not all be there yet."""
    dtype: gl.constexpr = inbox.at.dtype.element_ty
    width: gl.constexpr = dtype.primitive_bitwidth // 8
    asm: gl.constexpr = _peek_ptx(CHUNKS, width, width * CHUNK_VALUES)
    operands = [inbox.at, inbox.tag, inbox.wanted]
    return gl.inline_asm_elementwise(
        asm, constraints(width * CHUNKS, 4, 8), operands, (inbox.at.dtype.element_ty,) * CHUNKS, False, 4
    )


@gluon.jit
def receive(inbox: Inbox, peeked: gl.tuple) -> gl.tuple:
    """The message's chunks. Only the loads that came too early are repeated."""
    dtype: gl.constexpr = inbox.at.dtype.element_ty
    width: gl.constexpr = dtype.primitive_bitwidth // 8
    CHUNKS: gl.constexpr = len(peeked)
    asm: gl.constexpr = _await_ptx(CHUNKS, width, width * CHUNK_VALUES, TRIES)
    operands = (inbox.at.to(gl.int64), inbox.tag) + peeked
    return gl.inline_asm_elementwise(
        asm,
        constraints(width * CHUNKS, 4, 4 + width * CHUNKS),
        operands,
        (inbox.at.dtype.element_ty,) * CHUNKS,
        False,
        4,
    )
