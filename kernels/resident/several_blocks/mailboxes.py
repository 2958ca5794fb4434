"""Blocks that share a layer pass values through L2, with no barrier and no fence.

A mailbox has two slots and starts as zeros. Message n goes to slot n % 2. It is made of words of one float32 or two,
each stored and loaded in one piece, whose lowest bit is a tag that flips every time the slot is reused. A reader spins
until all its words carry the tag it expects, so each word vouches for itself and no value, NaN included, can stall the
exchange. In the functions here, WORD is the number of values in a word.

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
    has_last: gl.tensor  # whether the last chunk, which the layer may not fill, has something there; else it is zeros
    tag: gl.tensor


@gluon.constexpr_function
def _load(chunk: int, word: int, address: str, guard: str) -> str:
    """Into that chunk's registers. A load of 64 bits is sure to be of one piece, and a vector of two 32 is not."""
    values, source = [f"v{4 * chunk + k}" for k in range(4)], f"[{address}+{4 * CHUNK_VALUES.value * chunk}]"
    if word == 1:
        return f"{guard} ld.relaxed.gpu.global.v4.b32 {{{', '.join(values)}}}, {source};\n"
    low, high = f"{{{values[0]}, {values[1]}}}", f"{{{values[2]}, {values[3]}}}"
    before, after = f"mov.b64 low, {low}; mov.b64 high, {high};", f"mov.b64 {low}, low; mov.b64 {high}, high;"
    return f"{before if guard else ''} {guard} ld.relaxed.gpu.global.v2.b64 {{low, high}}, {source}; {after}\n"


@gluon.constexpr_function
def _peek_ptx(chunks: int, word: int) -> str:
    """Operands: four results for each chunk, then four each of the address, the tag and `has_last`."""
    address, tag, has_last = (f"${4 * chunks + 4 * k}" for k in range(3))
    code = "".join(f"mov.b32 v{4 * chunks - 1 - k}, {tag if (3 - k) % word == 0 else 0}; " for k in range(4))
    code += f"setp.ne.b32 p, {has_last}, 0;\n"
    code += "".join(_load(chunk, word, address, "@p" if chunk == chunks - 1 else "") for chunk in range(chunks))
    results = "".join(f"mov.b32 ${k}, v{k}; " for k in range(4 * chunks))
    return f"{{ .reg .pred p; .reg .b32 v<{4 * chunks}>; .reg .b64 low, high;\n{code}{results}}}"


@gluon.constexpr_function
def _compare_tags(chunks: range, word: int, tag: str) -> str:
    """Sets p if all the words of those chunks have come."""
    code = "mov.b32 late, 0; "
    for k in range(4 * chunks.start, 4 * chunks.stop, 2 * word):
        code += f"lop3.b32 t, v{k}, v{k + word}, {tag}, 0x7E; or.b32 late, late, t; "  # 0x7E is (x ^ z) | (y ^ z)
    return f"{code}and.b32 late, late, 1; setp.eq.b32 p, late, 0;\n"


@gluon.constexpr_function
def _await_ptx(chunks: int, word: int, tries: int, clears_tags: bool) -> str:
    """Operands: four results for each chunk, four each of the address and the tag, then the peeked values."""
    count = 4 * chunks
    address, tag = f"${count}", f"${count + 4}"
    masks = [0xFFFFFFFF - (clears_tags and k % word == 0) for k in range(count)]
    retries = [_compare_tags(range(c, c + 1), word, tag) + _load(c, word, address, "@!p") for c in range(chunks)]
    return (
        f"{{ .reg .b32 t, late, tries, v<{count}>; .reg .b64 low, high; .reg .pred p; mov.b32 tries, 0;\n"
        + "".join(f"mov.b32 v{k}, ${count + 8 + k}; " for k in range(count))
        + f"\nagain: {_compare_tags(range(chunks), word, tag)}"
        + "vote.sync.all.pred p, p, 0xFFFFFFFF; @p bra.uni arrived;\n"
        + "".join(retries)
        + f"add.u32 tries, tries, 1; setp.eq.u32 p, tries, {tries}; @p trap; bra.uni again;\narrived: "
        + "".join(f"and.b32 ${k}, v{k}, {mask}; " for k, mask in enumerate(masks))
        + "}"
    )


@gluon.constexpr_function
def _send_ptx(word: int) -> str:
    """Operands: `word` each of an unused result, the address, whether to send, the tag and the values."""
    address, wanted, tag, first = (f"${word * k}" for k in range(1, 5))
    code = f"lop3.b32 tagged, {first}, 0xFFFFFFFE, {tag}, 0xEA; setp.ne.b32 p, {wanted}, 0; "  # 0xEA is (x & y) | z
    if word == 1:
        code += f"@p st.relaxed.gpu.global.b32 [{address}], tagged;"
    else:
        code += f"mov.b64 pair, {{tagged, ${4 * word + 1}}}; @p st.relaxed.gpu.global.b64 [{address}], pair;"
    return f"{{ .reg .pred p; .reg .b32 tagged; .reg .b64 pair; {code} }}"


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
def send(at: gl.tensor, values: gl.tensor, mask: gl.tensor, message: gl.tensor, WORD: gl.constexpr) -> None:
    """Each WORD of a thread's values must be adjacent in memory, aligned, and masked alike."""
    operands = [at.to(gl.int64), mask.to(gl.int32), _tag(message), values]
    gl.inline_asm_elementwise(_send_ptx(WORD), constraints(WORD, WORD, 3 * WORD), operands, gl.int32, False, WORD)


@gluon.jit
def open_inbox(at: gl.tensor, has_last: gl.tensor, message: gl.tensor) -> Inbox:
    return Inbox(at, has_last.to(gl.int32), _tag(message))


@gluon.jit
def peek(inbox: Inbox, CHUNKS: gl.constexpr, WORD: gl.constexpr) -> gl.tuple:
    """Start reading a message, which may not all be there yet."""
    asm: gl.constexpr = _peek_ptx(CHUNKS, WORD)
    operands = [inbox.at, inbox.tag, inbox.has_last]
    return gl.inline_asm_elementwise(asm, constraints(4 * CHUNKS, 4, 8), operands, (gl.float32,) * CHUNKS, False, 4)


@gluon.jit
def receive(inbox: Inbox, peeked: gl.tuple, WORD: gl.constexpr, CLEARS_TAGS: gl.constexpr) -> gl.tuple:
    """The message's chunks. Only the loads that came too early are repeated."""
    CHUNKS: gl.constexpr = len(peeked)
    asm: gl.constexpr = _await_ptx(CHUNKS, WORD, TRIES, CLEARS_TAGS)
    kinds: gl.constexpr = constraints(4 * CHUNKS, 4, 4 + 4 * CHUNKS)
    operands = (inbox.at.to(gl.int64), inbox.tag) + peeked
    return gl.inline_asm_elementwise(asm, kinds, operands, (gl.float32,) * CHUNKS, False, 4)
