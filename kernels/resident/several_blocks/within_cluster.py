"""The link between the blocks of a cluster. `through_l2.py` is the other link, with the same functions.

Forward, the sender scales and rounds its part of h, so a message is the matmul's right operand as it arrives:
[units / 32, samples, 32 units] in 16 bits, then [senders, samples] factors that undo the scaling.
Backward, a message is [senders, samples, the receiver's units] in float32.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import shared_memory
from ..common import indices, neighbours, operand_type
from .cluster import Slots, await_message, open_slots, send_product, send_words, slot_of, start_in, wait_for_cluster
from .operands import Received, mma_layout, right_layout, round_operands
from .weights import nth_chunk

FACTOR_BYTES = gl.constexpr(1024)  # 16 senders need half, but a slot is cleared 1024 bytes at a time


@gluon.constexpr_function
def _h_bytes(tiling: Any) -> int:
    return 2 * tiling.chunks.value * tiling.chunk.value * tiling.samples.value


@gluon.constexpr_function
def slot_bytes(tiling: Any, backward: bool) -> int:
    if backward:
        return 4 * tiling.blocks.value * tiling.samples.value * tiling.units.value
    return _h_bytes(tiling) + FACTOR_BYTES.value


@gluon.jit
def open_link(
    mailboxes: None,
    mailbox: gl.tensor,
    used: gl.tensor,
    BACKWARD: gl.constexpr,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> Slots:
    sample_bytes: gl.constexpr = 4 * TILING.units if BACKWARD else 2 * TILING.units + 4 * (FORM.dtype == gl.float32)
    return open_slots(used, sample_bytes, slot_bytes(TILING, BACKWARD), TILING)


@gluon.jit
def close_link() -> None:
    """No block may end while its stores are on their way."""
    wait_for_cluster()


@gluon.jit
def peek(slots: Slots, tile: gl.tensor, message: gl.tensor, BACKWARD: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """A message comes without being asked for."""
    return ()


@gluon.jit
def _h_offset(sample: gl.tensor, unit: gl.tensor) -> gl.tensor:
    """In the order of an mma's right operand: of each 16 units, lane q of a sample's four has 2q, 2q + 1, and 8 on."""
    return 2 * (unit // 32 * 256 + sample * 32 + unit % 8 // 2 * 8 + unit % 32 // 8 * 2 + unit % 2)


@gluon.jit
def _in_words(rounded: gl.tensor) -> gl.tensor:
    """From [samples, units] in 16 bits to a pair of units for each lane. With 32 units, two lanes have each pair."""
    bits = rounded.to(gl.uint16, bitcast=True).to(gl.int32)
    if bits.shape[1] == 64:
        low, high = gl.split(bits.reshape(bits.shape[0], 32, 2))
        words = low | high << 16
    else:
        layout: gl.constexpr = bits.type.layout
        own = bits << 16 * (indices(bits.shape[0], 32, layout)[1] % 2)
        ptx: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, 0xFFFFFFFF;"
        words = own | gl.inline_asm_elementwise(ptx, "=r,r", [own], gl.int32, False, 1)
    return words


@gluon.jit
def send_h(
    slots: Slots, h: gl.tensor, tile: gl.tensor, message: gl.tensor, FORM: gl.constexpr, TILING: gl.constexpr
) -> None:
    COPIES: gl.constexpr = 64 // TILING.units  # lanes with the same word, which share out the receivers
    rounded, unscale = round_operands((h,), FORM.dtype)
    by_lane: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [TILING.warps, 1], [1, 0])
    words = gl.convert_layout(_in_words(rounded[0]), by_lane, assert_trivial=True)
    sample, lane = indices(TILING.samples, 32, by_lane)
    own, is_used = gl.program_id(0) % TILING.blocks, sample < slots.used
    slot, barrier = slot_of(slots, tile, message, slot_bytes(TILING, False))
    if FORM.dtype == gl.float32:
        factors = gl.convert_layout(unscale, gl.SliceLayout(1, by_lane), assert_trivial=True)[:, None]
        there = start_in(slots, lane % TILING.blocks)
        at = there + slot + _h_bytes(TILING) + 4 * (own * TILING.samples + sample)
        send_words(at, there + barrier, is_used & (lane < TILING.blocks), factors)
    offset = slot + _h_offset(sample, own * TILING.units + lane // COPIES * 2)
    for first in gl.static_range(0, TILING.blocks, COPIES):
        further = first + lane % COPIES  # than this block, so that the senders do not all start with the same one
        there = start_in(slots, (own + further) % TILING.blocks)
        send_words(there + offset, there + barrier, is_used & (further < TILING.blocks), words)


@gluon.jit
def receive_h(
    slots: Slots, tile: gl.tensor, message: gl.tensor, peeked: gl.tuple, FORM: gl.constexpr, TILING: gl.constexpr
) -> Received:
    """In each chunk, a warp multiplies the units of a single sender."""
    SPLITS: gl.constexpr = TILING.splits
    right: gl.constexpr = right_layout(SPLITS, TILING.warps)
    split = gl.arange(0, SPLITS, gl.SliceLayout(1, gl.SliceLayout(2, right)))[:, None][:, :, None]
    depth, sample = indices(TILING.units, TILING.samples, gl.SliceLayout(0, right))
    offset = _h_offset(sample[None, :, :], split * TILING.units + depth[None, :, :])
    sender, column = indices(SPLITS, TILING.samples, gl.SliceLayout(1, mma_layout(SPLITS, TILING.warps)))
    factor_offset = _h_bytes(TILING) + 4 * (sender * TILING.samples + column)

    slot = await_message(slots, tile, message, slot_bytes(TILING, False))
    chunks, factors = (), ()
    for chunk in gl.static_range(TILING.chunks):
        chunks += (shared_memory.load_halves(slot + offset, chunk * 2 * TILING.chunk * 8, operand_type(FORM.dtype)),)
        if FORM.dtype == gl.float32:
            factors += (shared_memory.load_floats(slot + factor_offset, chunk * 4 * SPLITS * 8, 2),)
    return Received(chunks, factors, ())


@gluon.jit
def send_dh(
    slots: Slots, part: gl.tensor, CHUNK: gl.constexpr, tile: gl.tensor, message: gl.tensor, TILING: gl.constexpr
) -> None:
    row, sample = indices(TILING.chunk, TILING.samples, gl.SliceLayout(0, part.type.layout))
    unit = row // 16 * 16 + row % 8 * 2  # as `hold_weights` has shuffled them
    receiver = nth_chunk(CHUNK, True, TILING) * (TILING.chunk // TILING.units) + unit // TILING.units
    slot, barrier = slot_of(slots, tile, message, slot_bytes(TILING, True))
    there, own = start_in(slots, receiver % TILING.blocks), gl.program_id(0) % TILING.blocks
    at = there + slot + 4 * ((own * TILING.samples + sample) * TILING.units + unit % TILING.units)
    is_wanted = (sample < slots.used) & (receiver < TILING.blocks)
    send_product(at[None, :, :], (there + barrier)[None, :, :], is_wanted[None, :, :], part)


@gluon.jit
def receive_dh(
    slots: Slots, tile: gl.tensor, message: gl.tensor, peeked: gl.tuple, cell: gl.constexpr, TILING: gl.constexpr
) -> gl.tensor:
    sample, unit = indices(TILING.samples, TILING.units, cell)
    at = await_message(slots, tile, message, slot_bytes(TILING, True)) + 4 * (sample * TILING.units + unit)
    total = shared_memory.load_floats(at, 0, neighbours(cell))
    for sender in gl.static_range(1, TILING.blocks):
        total += shared_memory.load_floats(at, sender * 4 * TILING.samples * TILING.units, neighbours(cell))
    return total
