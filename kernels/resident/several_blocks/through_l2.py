"""The link between blocks that are not a cluster: mailboxes in L2. `within_cluster.py` has the same functions.

Forward, all the blocks read the same message. A float32 h is scaled and rounded by each reader, and a 16-bit one comes
ready in the upper half of its word.
Backward, a message is [receiver, sender, units, samples], so that a warp's stores and its loads are both contiguous.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import indices
from . import mailboxes as mail
from .mailboxes import CHUNK_VALUES, Inbox
from .operands import Received, allocate_operands, as_right_operand, mma_layout, right_layout, round_operands
from .partial_sums import add_parts, allocate_partials

H_WORD = gl.constexpr(1)  # a thread may have a single unit's h to send
DH_WORD = gl.constexpr(2)  # a thread's part of a product has two samples side by side


class Link(NamedTuple):
    mailboxes: gl.tensor
    first: gl.tensor  # the mailbox of the group's first tile
    buffers: gl.tuple  # in shared memory: forward for the operands, backward for the partial sums


@gluon.constexpr_function
def reads_directly(tiling: Any) -> bool:
    """Whether each warp has columns of W_hh that no other has, and so reads just those of h, with no shared memory."""
    return tiling.splits.value == tiling.warps.value


@gluon.jit
def open_link(
    mailboxes: gl.tensor,
    mailbox: gl.tensor,
    used: gl.tensor,
    BACKWARD: gl.constexpr,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> Link:
    if BACKWARD:
        buffers = allocate_partials(1, TILING.chunk // TILING.units, TILING)
    else:
        count: gl.constexpr = 0 if reads_directly(TILING) else TILING.chunks
        buffers = allocate_operands(count, FORM.dtype, TILING.splits, TILING.chunk, TILING)
    return Link(mailboxes, mailbox, buffers)


@gluon.jit
def close_link() -> None:
    """The mailboxes outlast the blocks."""


@gluon.jit
def _h_position(sample: gl.tensor, column: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """Of a value of h in its chunk of a message. A thread reads four adjacent ones."""
    if reads_directly(TILING):  # as in an mma's right operand: a lane has columns 0, 1, 8 and 9, from every second
        at = column // 16 * 128 + sample * 16 + column % 8 // 2 * 4 + column % 16 // 8 * 2 + column % 2
    else:
        at = sample * TILING.chunk + column
    return at


@gluon.jit
def _h_inbox(link: Link, tile: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> Inbox:
    """Its chunks are right operands, [warps, 16, samples], if the warps read directly; else [samples, chunk]."""
    if reads_directly(TILING):
        right: gl.constexpr = right_layout(TILING.splits, TILING.warps)
        warp = gl.arange(0, TILING.warps, gl.SliceLayout(1, gl.SliceLayout(2, right)))[:, None][:, :, None]
        depth, sample = indices(16, TILING.samples, gl.SliceLayout(0, right))
        sample, column = sample[None, :, :], 16 * warp + depth[None, :, :]
    else:
        rows: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [TILING.warps, 1], [1, 0])
        sample, column = indices(TILING.samples, TILING.chunk, rows)
    at = mail.slot(link.mailboxes, link.first + tile, message, TILING.chunks * CHUNK_VALUES)
    has_last = (TILING.chunks - 1) * TILING.chunk + column < TILING.blocks * TILING.units
    return mail.open_inbox(at + _h_position(sample, column, TILING), has_last, message)


@gluon.jit
def _dh_inbox(link: Link, tile: gl.tensor, message: gl.tensor, TILING: gl.constexpr) -> Inbox:
    size: gl.constexpr = TILING.chunks * CHUNK_VALUES
    row, sample = indices(TILING.chunk, TILING.samples, gl.BlockedLayout([1, 4], [16, 2], [TILING.warps, 1], [1, 0]))
    at = mail.slot(link.mailboxes, link.first + tile, message, TILING.blocks * size)
    at += gl.program_id(0) % TILING.blocks * size
    has_last = (TILING.chunks - 1) * TILING.chunk + row < TILING.blocks * TILING.units
    return mail.open_inbox(at + (row * TILING.samples + sample), has_last, message)


@gluon.jit
def peek(link: Link, tile: gl.tensor, message: gl.tensor, BACKWARD: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """Starts reading a message, which may not all be there yet."""
    if BACKWARD:
        return mail.peek(_dh_inbox(link, tile, message, TILING), TILING.chunks, DH_WORD)
    else:
        return mail.peek(_h_inbox(link, tile, message, TILING), TILING.chunks, H_WORD)


@gluon.jit
def send_h(
    link: Link, h: gl.tensor, tile: gl.tensor, message: gl.tensor, FORM: gl.constexpr, TILING: gl.constexpr
) -> None:
    layout: gl.constexpr = h.type.layout
    sample, unit = indices(TILING.samples, TILING.units, layout)
    unit += gl.program_id(0) % TILING.blocks * TILING.units
    at = mail.slot(link.mailboxes, link.first + tile, message, TILING.chunks * CHUNK_VALUES)
    at += unit // TILING.chunk * CHUNK_VALUES + _h_position(sample, unit % TILING.chunk, TILING)
    if FORM.dtype != gl.float32:
        h = h.to(FORM.dtype).to(gl.uint16, bitcast=True).to(gl.uint32) << 16
    mail.send(at, h, sample >= 0, message, H_WORD)


@gluon.jit
def receive_h(
    link: Link, tile: gl.tensor, message: gl.tensor, peeked: gl.tuple, FORM: gl.constexpr, TILING: gl.constexpr
) -> Received:
    """A float32 h is scaled for each sample: by each warp for itself if it reads directly, and else as a whole."""
    words = mail.receive(_h_inbox(link, tile, message, TILING), peeked, H_WORD, FORM.dtype == gl.float32)
    if FORM.dtype == gl.float32:
        h, unscale = round_operands(words, FORM.dtype)
    else:
        h = [(each.to(gl.uint32, bitcast=True) >> 16).to(gl.uint16).to(FORM.dtype, bitcast=True) for each in words]
    of_warps, of_samples = (), ()
    if reads_directly(TILING):
        if FORM.dtype == gl.float32:
            of_warps = (gl.convert_layout(unscale, gl.SliceLayout(1, mma_layout(TILING.splits, TILING.warps))),)
    else:
        for chunk in gl.static_range(TILING.chunks):
            link.buffers[chunk].store(as_right_operand(h[chunk], TILING.splits))
        h = [buffer.load(right_layout(TILING.splits, TILING.warps)) for buffer in link.buffers]
        if FORM.dtype == gl.float32:
            of_samples = (unscale,)
    return Received(h, of_warps, of_samples)


@gluon.jit
def send_dh(
    link: Link, part: gl.tensor, CHUNK: gl.constexpr, tile: gl.tensor, message: gl.tensor, TILING: gl.constexpr
) -> None:
    size: gl.constexpr = TILING.chunks * CHUNK_VALUES
    unit, sample = indices(TILING.chunk, TILING.samples, gl.SliceLayout(0, part.type.layout))
    at = mail.slot(link.mailboxes, link.first + tile, message, TILING.blocks * size)
    at += gl.program_id(0) % TILING.blocks * (TILING.units * TILING.samples)
    at += unit // TILING.units * size + unit % TILING.units * TILING.samples + sample
    at += CHUNK * (TILING.chunk // TILING.units) * size
    has_receiver = CHUNK * TILING.chunk + unit < TILING.blocks * TILING.units
    mail.send(at[None, :, :], part, has_receiver[None, :, :], message, DH_WORD)


@gluon.jit
def receive_dh(
    link: Link, tile: gl.tensor, message: gl.tensor, peeked: gl.tuple, cell: gl.constexpr, TILING: gl.constexpr
) -> gl.tensor:
    chunks = mail.receive(_dh_inbox(link, tile, message, TILING), peeked, DH_WORD, True)
    total = chunks[0]
    for chunk in gl.static_range(1, TILING.chunks):
        total += chunks[chunk]
    parts = total.reshape(TILING.chunk // TILING.units, TILING.units, TILING.samples).permute(0, 2, 1)
    return add_parts((parts,), link.buffers, cell, TILING)[0]
