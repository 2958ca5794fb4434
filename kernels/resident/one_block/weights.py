"""W_hh in registers, as the left operands of single matrix instructions. Those that are all padding are left out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import indices, largest_of_all, operand_type, scales
from .layouts import in_layout, mma_layout


@gluon.jit
def _load_gate(w_hh: gl.tensor, gate: gl.tensor, FORM: gl.constexpr, TILING: gl.constexpr) -> gl.tensor:
    lanes: gl.constexpr = TILING.units // 4
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [32 // lanes, lanes], [TILING.warps, 1], [1, 0])
    row, column = indices(TILING.units, TILING.units, layout)
    inside = (row < FORM.hidden) & (column < FORM.hidden)
    return gl.load(w_hh + (gate * FORM.hidden + row) * FORM.hidden + column, inside, 0.0)


@gluon.jit
def _in_sixteens(w: gl.tensor) -> gl.tuple:
    """Cuts [warps, 16, columns] along its columns, within each thread's registers."""
    if w.shape[2] == 16:
        return (w,)
    else:
        low, high = gl.split(w.reshape(w.shape[0], 16, 2, w.shape[2] // 2).permute(0, 1, 3, 2))
        return _in_sixteens(low) + _in_sixteens(high)


@gluon.jit
def _as_left_operands(w: gl.tensor, BACKWARD: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """[warps, 16, 16] each. Rows n and n + 8 are neighbouring units. Backward, so are the four depths of a lane."""
    warps: gl.constexpr = TILING.warps
    left: gl.constexpr = gl.DotOperandLayout(0, mma_layout(warps), 2)
    if BACKWARD:
        w = w.reshape(warps, 4, 2, 2, warps, 8, 2).permute(0, 4, 6, 5, 2, 1, 3).reshape(warps, TILING.units, 16)
        pieces = [each.permute(0, 2, 1) for each in _in_sixteens(gl.convert_layout(w, left).permute(0, 2, 1))]
    else:
        w = w.reshape(warps, 8, 2, TILING.units).permute(0, 2, 1, 3).reshape(warps, 16, TILING.units)
        pieces = _in_sixteens(gl.convert_layout(w, left))
    return [in_layout(each, left) for each in pieces]


@gluon.jit
def hold_weights(w_hh: gl.tensor, BACKWARD: gl.constexpr, FORM: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    """By gate, an operand for each 16 columns of W_hh; and the factor that unscales them."""
    scale, unscale = 1.0, 1.0
    if FORM.dtype == gl.float32:
        largest = 1
        for gate in range(FORM.gates):
            largest = gl.maximum(largest, largest_of_all((_load_gate(w_hh, gate, FORM, TILING),)))
        scale, unscale = scales(largest)
    gates = ()
    for k in gl.static_range(FORM.gates):
        w = _load_gate(w_hh, k, FORM, TILING)
        w = (w * scale if FORM.dtype == gl.float32 else w).to(operand_type(FORM.dtype))
        gates += (_as_left_operands(w, BACKWARD, TILING)[: (FORM.hidden + 15) // 16],)
    return gates, unscale
