"""The product between two layers of a wavefront, computed as its rows appear.

    forward     the lower layer's output -> dropout -> @ W_ih^T -> the upper layer's projected input
    backward    the upper layer's d_pre -> @ W_ih -> dropout -> the gradient of the lower layer's output

A block keeps some columns of the matrix in registers, and a group of blocks has them all. The groups take turns on
tiles of eight rows. The warps share out the depth, so each loads its own operands, and they add up in shared memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ....call import Sequences
from ...plan.wavefront import RELAY_ROWS, RELAY_SHARE
from ...step.dot import as_parts
from ...step.tiles import is_given
from ..common import indices
from ..several_blocks.operands import mma_layout
from .blanks import without_blanks

ROWS, SHARE = gl.constexpr(RELAY_ROWS), gl.constexpr(RELAY_SHARE)
ADJACENT = gl.constexpr(4)  # values along the depth that a thread loads at once
PIECES_AT_ONCE = gl.constexpr(8)  # the operands of more would spill


class Handover(NamedTuple):
    """The buffers between two layers."""

    narrow: Any  # the lower layer's output, or its gradient; starts blank
    wide: Any  # the upper layer's projected input, or its d_pre; starts blank
    y: Any  # these three are `Between`'s, or null. Forward, the relay fills the first two
    x: Any
    mask: Any


@gluon.jit
def _indices(LINES: gl.constexpr, COLUMNS: gl.constexpr, WARPS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Into [warps, LINES, COLUMNS]."""
    warp = gl.arange(0, WARPS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    line, column = indices(LINES, COLUMNS, gl.SliceLayout(0, layout))
    return warp, line[None, :, :], column[None, :, :]


@gluon.jit
def _hold_weights(w_ih: gl.tensor, column0: gl.tensor, FORM: gl.constexpr, RELAY: gl.constexpr) -> gl.tuple:
    """A left operand, [warps, columns, SHARE], for each piece of the depth."""
    left: gl.constexpr = gl.DotOperandLayout(0, mma_layout(RELAY.warps, RELAY.warps), ADJACENT)
    warp, column, depth = _indices(RELAY.columns, SHARE, RELAY.warps, left)
    PIECE: gl.constexpr = RELAY.warps * SHARE
    column, depth, held = column0 + column, warp * SHARE + depth, ()
    along_columns: gl.constexpr = 1 if RELAY.backward else RELAY.depth
    along_depth: gl.constexpr = RELAY.width if RELAY.backward else 1
    at = w_ih + (column * along_columns + depth * along_depth)
    for piece in gl.static_range(RELAY.pieces):
        inside = (column < RELAY.width) & (piece * PIECE + depth < RELAY.depth)
        held += as_parts(gl.load(at + piece * PIECE * along_depth, inside, 0.0), FORM)
    return held


@gluon.jit
def _is_active(row: gl.tensor, rows: gl.tensor, batch: gl.tensor, sequences: Sequences) -> gl.tensor:
    """Padding is written last or never, so nothing may wait for it."""
    active = row < rows
    if sequences.lengths is not None and sequences.offsets is None:
        active &= row // batch < gl.load(sequences.lengths + row % batch)
    return active


@gluon.jit
def _first_row(done: gl.tensor, rows: gl.tensor, RELAY: gl.constexpr) -> gl.tensor:
    """Of the tile that follows so many others. Past the last, a row that does not exist."""
    tiles = gl.cdiv(rows, ROWS)
    return gl.where(done < tiles, tiles - 1 - done if RELAY.backward else done, tiles) * ROWS


@gluon.jit
def _probes(source: gl.tensor, first: gl.tensor, RELAY: gl.constexpr) -> gl.tuple:
    """An address for each thread, spread over a tile, and its row.

    Once these values have come the rest nearly always has, and spinning on all would crowd L2.
    """
    PLACES: gl.constexpr = 4 * RELAY.warps
    line, place = indices(ROWS, PLACES, gl.BlockedLayout([1, 1], [8, 4], [1, RELAY.warps], [1, 0]))
    at = source + first.to(gl.int64) * RELAY.stride + (line * RELAY.stride + place * RELAY.depth // PLACES)
    return at, first + line


@gluon.jit
def _load_mask(handover: Handover, offsets: gl.tensor, inside: gl.tensor) -> gl.tensor:
    """Without dropout, everything is kept."""
    return gl.load(handover.mask + offsets, inside & is_given(handover.mask), 1)


@gluon.jit
def _dropped(values: gl.tensor, mask: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """As PyTorch's dropout, a product, so that NaN stays."""
    return values * gl.where(mask != 0, scale, 0.0)


@gluon.jit
def _multiply(
    held: gl.tuple,
    source: gl.tensor,
    first: gl.tensor,
    rows: gl.tensor,
    batch: gl.tensor,
    sequences: Sequences,
    handover: Handover,
    dropout_scale: gl.tensor,
    keeps_copies: gl.tensor,
    FORM: gl.constexpr,
    RELAY: gl.constexpr,
) -> gl.tensor:
    """Each warp's partial sums for a tile, [warps, columns, rows]."""
    PIECE: gl.constexpr = RELAY.warps * SHARE
    mma: gl.constexpr = mma_layout(RELAY.warps, RELAY.warps)
    warp, depth, line = _indices(SHARE, ROWS, RELAY.warps, gl.DotOperandLayout(1, mma, ADJACENT))
    depth += warp * SHARE
    offsets = first.to(gl.int64) * RELAY.stride + (line * RELAY.stride + depth)
    active = _is_active(first + line, rows, batch, sequences)
    parts = gl.zeros((RELAY.warps, RELAY.columns, ROWS), gl.float32, mma)
    for start in gl.static_range(0, RELAY.pieces, PIECES_AT_ONCE):
        loaded, masks = (), ()
        for piece in gl.static_range(start, min(start + PIECES_AT_ONCE, RELAY.pieces)):
            inside = active & (piece * PIECE + depth < RELAY.depth)
            loaded += (gl.load(source + offsets + piece * PIECE, inside, 0.0),)
            if not RELAY.backward:
                masks += (_load_mask(handover, offsets + piece * PIECE, inside),)
        loaded = without_blanks(loaded, source + offsets + start * PIECE, PIECE)
        for k in gl.static_range(len(loaded)):
            operand, at = loaded[k], offsets + (start + k) * PIECE
            if not RELAY.backward:
                operand = _dropped(operand, masks[k], dropout_scale).to(FORM.dtype)
                kept = keeps_copies & (first + line < rows) & ((start + k) * PIECE + depth < RELAY.depth)
                gl.store(handover.y + at, loaded[k], kept & is_given(handover.y))
                gl.store(handover.x + at, operand, kept & is_given(handover.x))
            parts = mma_v2(held[start + k], as_parts(operand, FORM)[0], parts, "tf32")
    return parts


@gluon.jit
def relay(
    block: gl.tensor,
    blocks: gl.tensor,
    rows: gl.tensor,
    batch: gl.tensor,
    w_ih: gl.tensor,
    sequences: Sequences,
    handover: Handover,
    dropout_scale: gl.tensor,
    FORM: gl.constexpr,
    RELAY: gl.constexpr,
) -> None:
    """This is one of that many blocks."""
    LANES: gl.constexpr = min(RELAY.columns, 32)
    summing: gl.constexpr = gl.BlockedLayout(
        [RELAY.warps, 1, RELAY.columns // LANES], [1, 32 // LANES, LANES], [1, RELAY.warps, 1], [2, 1, 0]
    )
    group, groups, column0 = block // RELAY.blocks, blocks // RELAY.blocks, block % RELAY.blocks * RELAY.columns
    held = _hold_weights(w_ih, column0, FORM, RELAY)
    line, column = indices(ROWS, RELAY.columns, gl.SliceLayout(0, summing))
    column += column0
    source, target = (handover.wide, handover.narrow) if RELAY.backward else (handover.narrow, handover.wide)

    probe_at, probe_row = _probes(source, _first_row(group, rows, RELAY), RELAY)
    probed = gl.load(probe_at, _is_active(probe_row, rows, batch, sequences), 0.0)
    for done in range(group, gl.where(group < groups, gl.cdiv(rows, ROWS), 0), groups):  # a last group may be short
        first = _first_row(done, rows, RELAY)
        offsets = first.to(gl.int64) * RELAY.width + (line * RELAY.width + column)
        inside = (first + line < rows) & (column < RELAY.width)
        without_blanks((probed,), _probes(source, first, RELAY)[0], 0)
        if RELAY.backward:
            mask = _load_mask(handover, offsets, inside)
        parts = _multiply(
            held, source, first, rows, batch, sequences, handover, dropout_scale, column0 == 0, FORM, RELAY
        )
        probe_at, probe_row = _probes(source, _first_row(done + groups, rows, RELAY), RELAY)
        probed = gl.load(probe_at, _is_active(probe_row, rows, batch, sequences), 0.0)
        product = gl.sum(gl.convert_layout(parts.permute(0, 2, 1), summing), 0)
        gl.store(target + offsets, _dropped(product, mask, dropout_scale) if RELAY.backward else product, inside)
