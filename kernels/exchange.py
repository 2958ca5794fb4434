"""Blocks that share a layer pass float32 values through L2, with no barrier and no fence.

A mailbox has two slots and starts as zeros. Message n goes to slot n % 2, and the lowest bit of each of its words is
a tag that flips every time the slot is reused. A reader spins until all its words carry the tag it expects, so each
word vouches for itself and no value, NaN included, can stall the exchange.

A slot is never overwritten early: a block sends message n + 2 only after it has received message n + 1 from every
other block, and they sent that only after reading message n. So sends and receives must strictly alternate, and the
launch must be cooperative.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

CHUNK_WORDS = gl.constexpr(1024)  # one 16-byte load for each of 256 threads
TRIES = gl.constexpr(1 << 26)  # tens of seconds; then the kernel traps, where it would otherwise hang


@gluon.constexpr_function
def _receive_ptx(chunks: int, chunk_words: int, tries: int) -> str:
    """Operands, four for each tensor: the chunks' words, then the address, the tag and the number of chunks to read."""
    address, tag, wanted = (f"${4 * (chunks + k)}" for k in range(3))
    start, loads, tests, finish = "", "", "", ""
    for c in range(chunks):
        words = [f"w{4 * c + k}" for k in range(4)]
        a, b, d, e = words
        start += f"setp.gt.s32 late{c}, {wanted}, {c}; " + "".join(f"mov.b32 {w}, {tag}; " for w in words) + "\n"
        loads += f"@late{c} ld.relaxed.gpu.global.v4.b32 {{{', '.join(words)}}}, [{address}+{4 * chunk_words * c}];\n"
        # 0x7E is (x ^ z) | (y ^ z), and 0xA8 is (x | y) & z
        tests += f"lop3.b32 s, {a}, {b}, {tag}, 0x7E; lop3.b32 t, {d}, {e}, {tag}, 0x7E; lop3.b32 t, s, t, 1, 0xA8; "
        tests += f"setp.ne.b32 late{c}, t, 0; or.b32 missing, missing, t;\n"
        finish += "".join(f"and.b32 ${w[1:]}, {w}, 0xFFFFFFFE; " for w in words) + "\n"
    return (
        f"{{ .reg .b32 s, t, missing, tries, w<{4 * chunks}>; .reg .pred p, late<{chunks}>;\n"
        f"mov.b32 tries, 0; {start}"
        f"again: {loads}"
        f"add.u32 tries, tries, 1; setp.eq.u32 p, tries, {tries}; @p trap; mov.b32 missing, 0;\n{tests}"
        "setp.ne.b32 p, missing, 0; vote.sync.any.pred p, p, 0xFFFFFFFF; @p bra.uni again;\n"
        f"{finish}}}"
    )


@gluon.constexpr_function
def _receive_operands(chunks: int) -> str:
    return ",".join(["=r"] * 4 * chunks + ["l"] * 4 + ["r"] * 8)


@gluon.constexpr_function
def _send_ptx(words: int) -> str:
    """Operands, `words` for each tensor: an unused result, the address, the tagged words and whether to send."""
    values = ", ".join(f"${2 * words + k}" for k in range(words))
    store = f"st.relaxed.gpu.global{f'.v{words}' if words > 1 else ''}.b32 [${words}], {{{values}}};"
    return f"{{ .reg .pred p; setp.ne.b32 p, ${3 * words}, 0; @p {store} }}"


@gluon.constexpr_function
def _send_operands(words: int) -> str:
    return ",".join(["=r"] * words + ["l"] * words + ["r"] * 2 * words)


@gluon.jit
def _tag(message: gl.tensor) -> gl.tensor:
    return (~message >> 1) & 1


@gluon.jit
def slot(mailboxes: gl.tensor, mailbox: gl.tensor, message: gl.tensor, WORDS: gl.constexpr) -> gl.tensor:
    return mailboxes + (2 * mailbox + (message & 1)) * WORDS


@gluon.jit
def send(at: gl.tensor, values: gl.tensor, mask: gl.tensor, message: gl.tensor, VECTOR: gl.constexpr) -> None:
    """Each VECTOR of a thread's registers must be adjacent in memory, aligned, and masked alike."""
    words = values.to(gl.int32, bitcast=True) & -2 | _tag(message)
    operands = [at, words, mask.to(gl.int32)]
    gl.inline_asm_elementwise(_send_ptx(VECTOR), _send_operands(VECTOR), operands, gl.int32, False, VECTOR)


@gluon.jit
def receive(at: gl.tensor, wanted: gl.tensor, message: gl.tensor, CHUNKS: gl.constexpr) -> gl.tuple:
    """A tuple of CHUNKS tensors. `at` points into the first, with four adjacent words for each thread.

    A thread reads its first `wanted` chunks and gets zeros for the rest. Its loads are in flight together,
    and only those that came too early are repeated.
    """
    asm: gl.constexpr = _receive_ptx(CHUNKS, CHUNK_WORDS, TRIES)
    operands = [at, _tag(message), wanted]
    return gl.inline_asm_elementwise(asm, _receive_operands(CHUNKS), operands, (gl.float32,) * CHUNKS, False, 4)
