"""Keeping the latency of memory out of a step: rows are prefetched to L2, and loaded a step before their use."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...call import Sequences
from ..buffers import Saved
from ..step.arguments import Gradients
from ..step.backward import fetch, output_gradient_pointers
from ..step.tiles import Place, Tile, gate_pointers, is_given, load_each, pointers
from .common import neighbours
from .wavefront.blanks import without_blanks


@gluon.constexpr_function
def _prefetch_pack(units: int, bits: int) -> int:
    """How many of a thread's units need only one prefetch, if their addresses are `bits` apart. A sector has 256."""
    return max(pack for pack in (1, 2, 4) if pack == 1 or (pack <= units and pack * bits <= 256))


@gluon.constexpr_function
def _prefetch_ptx(pack: int) -> tuple[str, str]:
    ptx = f"{{ .reg .pred p; setp.ne.b32 p, ${2 * pack}, 0; @p prefetch.global.L2 [${pack}]; }}"
    return ptx, ",".join(["=r"] * pack + ["l"] * pack + ["r"] * pack)


@gluon.jit
def _prefetch(first_column: gl.tensor, COLUMNS: gl.constexpr, tile: Tile, mask: gl.tensor) -> None:
    """Brings all the columns as far as L2. The units spread out over the row, so one instruction often covers it."""
    BITS: gl.constexpr = COLUMNS * first_column.dtype.element_ty.primitive_bitwidth
    PACK: gl.constexpr = _prefetch_pack(neighbours(first_column.type.layout), BITS)
    operands = [first_column + tile.unit * (COLUMNS - 1), mask.to(gl.int32)]
    gl.inline_asm_elementwise(_prefetch_ptx(PACK)[0], _prefetch_ptx(PACK)[1], operands, gl.int32, False, PACK)


@gluon.jit
def prefetch_input(projected: gl.tensor, tile: Tile, place: Place, FORM: gl.constexpr) -> None:
    if FORM.inputs > 0:
        _prefetch(pointers(projected, place.row, tile, FORM.inputs, FORM), FORM.inputs, tile, place.active)


@gluon.jit
def prefetch_saved(
    tile: Tile, place: Place, sequences: Sequences, saved: Saved, gradients: Gradients, FORM: gl.constexpr
) -> None:
    """What `fetch` will read."""
    if saved.halves is not None:
        _prefetch(
            pointers(saved.halves, place.row, tile, FORM.half_columns, FORM), FORM.half_columns, tile, place.active
        )
    if saved.floats is not None:
        at = pointers(saved.floats, place.row, tile, FORM.float_columns, FORM)
        _prefetch(at, FORM.float_columns, tile, place.active)
    if FORM.gradient_reads_output:
        _prefetch(pointers(saved.operand, place.row, tile, 1, FORM), 1, tile, place.active)
    if gradients.other_states is not None:
        at = pointers(gradients.other_states, place.row, tile, FORM.other_states, FORM)
        _prefetch(at, FORM.other_states, tile, place.active & is_given(gradients.other_states))
    at = output_gradient_pointers(tile, place, sequences, gradients, FORM)
    _prefetch(at, 1, tile, place.active & is_given(gradients.y))


@gluon.jit
def set_aside(loaded: gl.tuple) -> gl.tuple:
    """Values that are on their way from memory, for `take_up` in the next step.

    A lone 16-bit value gets a whole register. The compiler would pack two into one, and wait for them to do so.
    """
    kept = ()
    for k in gl.static_range(len(loaded)):
        value = loaded[k]
        if value.dtype.primitive_bitwidth == 16 and neighbours(value.type.layout) == 1:
            value = gl.inline_asm_elementwise("cvt.u32.u16 $0, $1;", "=r,h", [value], gl.int32, True, 1)
        kept += (value,)
    return kept


@gluon.jit
def take_up(kept: gl.tuple, like: gl.tuple) -> gl.tuple:
    """In the types of `like`."""
    values = ()
    for k in gl.static_range(len(kept)):
        values += (kept[k].to(gl.int16).to(like[k].dtype, bitcast=True) if kept[k].dtype == gl.int32 else kept[k],)
    return values


@gluon.jit
def load_input(projected: gl.tensor, tile: Tile, place: Place, FORM: gl.constexpr) -> gl.tuple:
    return load_each(gate_pointers(projected, place.row, tile, FORM.gates, FORM.gates, FORM), place.active)


@gluon.jit
def start_fetch(
    tile: Tile, place: Place, sequences: Sequences, saved: Saved, gradients: Gradients, FORM: gl.constexpr
) -> gl.tuple:
    return [set_aside(each) for each in fetch(tile, place, sequences, saved, gradients, FORM)]


@gluon.jit
def await_input(
    x: gl.tuple, projected: gl.tensor, tile: Tile, place: Place, FORM: gl.constexpr, TILING: gl.constexpr
) -> gl.tuple:
    """`x` was loaded for this place and set aside. In a wavefront, the layer below may not have got so far by then."""
    if TILING.layers > 1:
        x = without_blanks(x, pointers(projected, place.row, tile, FORM.gates, FORM), FORM.hidden)
    return x


@gluon.jit
def await_gradient(
    waiting: gl.tuple,
    tile: Tile,
    place: Place,
    sequences: Sequences,
    gradients: Gradients,
    FORM: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """Likewise for the gradient of y, among what `start_fetch` gave, and the layer above."""
    pre, before, dy, d_others = waiting
    if TILING.layers > 1:
        dy = without_blanks(dy, output_gradient_pointers(tile, place, sequences, gradients, FORM), 0)
    return pre, before, dy, d_others
