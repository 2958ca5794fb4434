"""A wavefront's two kernels, which give each block its role: a layer's ordinary time loop, or a relay.

The grid has a row for each layer, in the order in which they start, and then some rows for each relay. No block ever
waits for one that it feeds. The first three arguments are about all the layers, and the rest are those of the top
layer's own time loop. What has an entry for each layer, or each pair, starts at the top, and `down` counts along it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....call import Sequences
from ....definitions.cell import Weights
from ...buffers import Outputs, Saved
from ...step.arguments import Gradients
from ...step.tiles import is_given, of_direction
from ..one_block.backward import resident_backward as one_block_backward
from ..one_block.forward import resident_forward as one_block_forward
from ..several_blocks.backward import resident_backward as shared_backward
from ..several_blocks.forward import resident_forward as shared_forward
from .relay import Handover, relay

ALIGNING_ROWS = gl.constexpr(8)  # so many rows of any buffer are a multiple of 16 bytes


class Wave(NamedTuple):
    layers: Any
    rows: Any  # of the call
    mailbox_words: Any  # these two from one layer's to those of the next below it
    vector_words: Any
    dropout_scale: Any
    narrow: Any  # these two of the first `Handover`. The others' follow
    wide: Any


@gluon.jit
def _moved(pointer: gl.tensor, values: gl.tensor) -> gl.tensor:
    """Null stays null."""
    return gl.where(is_given(pointer), pointer + values, pointer)


@gluon.jit
def _narrow(wave: Wave, down: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """Of the `Handover` below that layer."""
    return wave.narrow + down.to(gl.int64) * gl.cdiv(wave.rows, ALIGNING_ROWS) * (ALIGNING_ROWS * FORM.hidden)


@gluon.jit
def _wide(wave: Wave, down: gl.tensor, FORM: gl.constexpr, RELAY: gl.constexpr) -> gl.tensor:
    ROW: gl.constexpr = (FORM.slots if RELAY.backward else FORM.gates) * FORM.hidden
    return wave.wide + down.to(gl.int64) * gl.cdiv(wave.rows, ALIGNING_ROWS) * (ALIGNING_ROWS * ROW)


@gluon.jit
def _run_time_loop(
    down: gl.tensor,
    weights: Weights,
    wave: Wave,
    steps: gl.tensor,
    batch: gl.tensor,
    projected: gl.tensor,
    sequences: Sequences,
    read: gl.tuple,
    written: gl.tuple,
    ends: Outputs | Gradients,
    saved: Saved,
    mailboxes: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
    LINK: gl.constexpr,
) -> None:
    """`projected` (None backward) and `ends` are the layer's own. The states and `saved` are the top layer's."""
    w = Weights(
        None,
        (of_direction(weights.w_hh, down),),
        None if weights.b_ih is None else (of_direction(weights.b_ih, down),),
        None if weights.b_hh is None else (of_direction(weights.b_hh, down),),
        None,
        None if weights.peephole is None else (of_direction(weights.peephole, down),),
    )
    # Each of a layer's states and saved buffers follows the same one of the layer below.
    state, column = down.to(gl.int64) * batch * FORM.hidden, down.to(gl.int64) * wave.rows * FORM.hidden
    read, written = [_moved(each, -state) for each in read], [_moved(each, -state) for each in written]
    kept = Saved(
        None if saved.halves is None else saved.halves - column * FORM.half_columns,
        None if saved.floats is None else saved.floats - column * FORM.float_columns,
        None if saved.operand is None else saved.operand - column,
        None,
    )
    mail = mailboxes + down * (wave.mailbox_words // 4 * 4)
    if projected is not None and TILING.blocks == 1:
        one_block_forward(steps, batch, projected, w, sequences, read, written, ends, kept, None, FORM, TILING)
    elif projected is not None:
        shared_forward(steps, batch, projected, w, sequences, read, written, ends, kept, mail, FORM, TILING, LINK)
    elif TILING.blocks == 1:
        one_block_backward(steps, batch, w, sequences, read, written, kept, ends, None, FORM, TILING)
    else:
        shared_backward(steps, batch, w, sequences, read, written, kept, ends, mail, FORM, TILING, LINK)


@gluon.jit
def _run_relay(
    batch: gl.tensor,
    weights: Weights,
    sequences: Sequences,
    wave: Wave,
    between: gl.tuple,
    FORM: gl.constexpr,
    RELAY: gl.constexpr,
) -> None:
    row, grid_rows = gl.program_id(1) - wave.layers, (gl.num_programs(1) - wave.layers) // (wave.layers - 1)
    down, block = row // grid_rows, row % grid_rows * gl.num_programs(0) + gl.program_id(0)
    y = of_direction([each[0] for each in between], down)
    x = of_direction([each[1] for each in between], down)
    mask = of_direction([each[2] for each in between], down)
    handover = Handover(_narrow(wave, down, FORM), _wide(wave, down, FORM, RELAY), y, x, mask)
    blocks, w_ih = grid_rows * gl.num_programs(0), of_direction(weights.w_ih, down)
    relay(block, blocks, wave.rows, batch, w_ih, sequences, handover, wave.dropout_scale, FORM, RELAY)


@gluon.jit
def wavefront_forward(
    weights: Weights,
    wave: Wave,
    between: gl.tuple,
    steps: gl.int32,
    batch: gl.int32,
    projected: gl.tensor,
    top_weights: None,
    sequences: Sequences,
    initial: gl.tuple,
    final: gl.tuple,
    outputs: Outputs,
    saved: Saved,
    mailboxes: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
    LINK: gl.constexpr,
    RELAY: gl.constexpr,
) -> None:
    """`projected` is the bottom layer's."""
    if gl.program_id(1) >= wave.layers:
        _run_relay(batch, weights, sequences, wave, between, FORM, RELAY)
    else:
        down = wave.layers - 1 - gl.program_id(1)
        x = gl.where(down == wave.layers - 1, projected, _wide(wave, down, FORM, RELAY))
        y = Outputs(gl.where(down == 0, outputs.y, _narrow(wave, down - 1, FORM)), None, None)
        _run_time_loop(
            down, weights, wave, steps, batch, x, sequences, initial, final, y, saved, mailboxes, FORM, TILING, LINK
        )


@gluon.jit
def wavefront_backward(
    weights: Weights,
    wave: Wave,
    between: gl.tuple,
    steps: gl.int32,
    batch: gl.int32,
    top_weights: None,
    sequences: Sequences,
    d_final: gl.tuple,
    d_initial: gl.tuple,
    saved: Saved,
    gradients: Gradients,
    mailboxes: gl.tensor,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
    LINK: gl.constexpr,
    RELAY: gl.constexpr,
) -> None:
    """`gradients.pre` is the bottom layer's."""
    if gl.program_id(1) >= wave.layers:
        _run_relay(batch, weights, sequences, wave, between, FORM, RELAY)
    else:
        down = gl.program_id(1)
        d = Gradients(
            gl.where(down == 0, gradients.y, _narrow(wave, down - 1, FORM)),
            gl.where(down == 0, gradients.y_step_rows, batch),
            gl.where(down == 0, gradients.y_sample_rows, 1),
            None,
            gl.where(down == wave.layers - 1, gradients.pre, _wide(wave, down, FORM, RELAY)),
            None,
            None if gradients.vectors is None else _moved(gradients.vectors, down * wave.vector_words),
        )
        _run_time_loop(
            down,
            weights,
            wave,
            steps,
            batch,
            None,
            sequences,
            d_final,
            d_initial,
            d,
            saved,
            mailboxes,
            FORM,
            TILING,
            LINK,
        )
