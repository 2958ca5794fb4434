"""A list of TF32 products in one launch, on Hopper's `wgmma`.

In TF32, `wgmma` takes only operands that are contiguous along the depth, and it truncates them. So a block loads each
piece into registers, rounds it, and turns it as it stores it to shared memory, while the piece before is multiplied.
That also lifts the need for aligned rows.

A job is one tile of a product over a share of its depth. Where the depth is shared, a second launch adds the parts up,
always in the same order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

PIECE = gl.constexpr(32)  # of the depth: 128 bytes, the width of shared memory's swizzle
ADDED_AT_ONCE = gl.constexpr(512)


class TermArguments(NamedTuple):
    left: Any
    right: Any
    left_stride: Any
    right_stride: Any
    depth: Any


class ProductArguments(NamedTuple):
    first_job: Any
    transposed: Any
    out: Any  # the parts, one after another, if the depth is shared
    out_stride: Any
    height: Any
    width: Any
    share: Any


class Tiling(NamedTuple):
    height: int
    width: int
    warps: int
    left_vector: int  # values that may be loaded at once
    right_vector: int
    out_vector: int
    forms: tuple[int, ...]  # the values of `transposed` that occur


@gluon.jit
def _multiple(value: gl.tensor, OF: gl.constexpr) -> gl.tensor:
    """The same value, in a way that shows the compiler that it is a multiple."""
    return value // OF * OF


@gluon.jit
def _aligned(address: gl.tensor, offset: gl.tensor, VECTOR: gl.constexpr) -> gl.tensor:
    """Their sum, with the promise that it is a multiple of VECTOR values."""
    return gl.multiple_of(address + offset, 4 * VECTOR)


@gluon.constexpr_function
def _load_layout(lines: int, along_depth: bool, warps: int) -> gl.BlockedLayout:
    """[lines, PIECE]. Where the lines are what is contiguous, a thread has four of them at several depths."""
    if along_depth:
        return gl.BlockedLayout([1, 4], [4, 8], [warps, 1], [1, 0])
    lanes, across = min(32, lines // 4), max(1, lines // 128)
    return gl.BlockedLayout([4, min(4, lines // (4 * warps))], [lanes, 32 // lanes], [across, warps // across], [0, 1])


class Reader(NamedTuple):
    start: gl.tensor
    advance: gl.tensor  # from one piece to the next
    strided: gl.tensor  # the two parts of an offset: apart, those of a thread's neighbouring values take no registers
    adjacent: gl.tensor
    is_line: gl.tensor
    k: gl.tensor
    depth: gl.tensor


@gluon.jit
def _reader(
    address: gl.tensor,
    stride: gl.tensor,
    lines: gl.tuple,
    depths: gl.tuple,
    LINES: gl.constexpr,
    ALONG_DEPTH: gl.constexpr,
    VECTOR: gl.constexpr,
) -> Reader:
    """`lines` and `depths` are each the first and the count."""
    layout: gl.constexpr = _load_layout(LINES, ALONG_DEPTH, gl.num_warps())
    line, k = gl.arange(0, LINES, gl.SliceLayout(1, layout))[:, None], gl.arange(0, PIECE, gl.SliceLayout(0, layout))
    k, stride = k[None, :], _multiple(stride, VECTOR)
    if ALONG_DEPTH:
        start, depth = (
            _aligned(address, lines[0].to(gl.int64) * stride + depths[0], VECTOR),
            _multiple(depths[1], VECTOR),
        )
        return Reader(start, gl.to_tensor(PIECE), line * stride, k, line < lines[1], k, depth)
    else:
        start = _aligned(address, depths[0].to(gl.int64) * stride + lines[0], VECTOR)
        return Reader(start, PIECE * stride, k * stride, line, line < _multiple(lines[1], VECTOR), k, depths[1])


@gluon.jit
def _load(reader: Reader, piece: gl.tensor) -> gl.tensor:
    at = reader.start + gl.cast(piece, gl.int64) * reader.advance + reader.strided + reader.adjacent
    return gl.load(at, reader.is_line & (reader.k < reader.depth - piece * PIECE), 0.0)


@gluon.jit
def _store(buffer: gl.shared_memory_descriptor, values: gl.tensor, ALONG_DEPTH: gl.constexpr) -> None:
    """A thread's four lines go a quarter of the tile apart, or neighbouring lanes would store to the same banks."""
    values = gl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [values], gl.float32, True, 1)
    if not ALONG_DEPTH:
        values = values.reshape(values.shape[0] // 4, 4, PIECE).permute(1, 0, 2).reshape(values.shape)
    buffer.store(values)


@gluon.jit
def _add_term(total: gl.tensor, left: Reader, right: Reader, buffers: gl.tuple, ALONG_DEPTH: gl.constexpr) -> gl.tensor:
    """ALONG_DEPTH has a bit for each operand."""
    loaded = (_load(left, 0), _load(right, 0))
    running = hopper.warpgroup_mma_init(total)
    # Without the maximum, ptxas allows for a loop that never runs, and then waits after each instruction.
    for piece in range(gl.maximum(gl.cdiv(left.depth, PIECE), 1)):
        left_buffer, right_buffer = buffers[0].index(piece % 2), buffers[1].index(piece % 2)
        _store(left_buffer, loaded[0], ALONG_DEPTH & 1)
        _store(right_buffer, loaded[1], ALONG_DEPTH & 2)
        hopper.fence_async_shared()
        loaded = (_load(left, piece + 1), _load(right, piece + 1))
        total = hopper.warpgroup_mma_wait(0, deps=(running,))
        running = hopper.warpgroup_mma(left_buffer, right_buffer.permute((1, 0)), total, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=(running,))


@gluon.jit
def _choose(options: gl.tuple, index: gl.tensor) -> gl.tuple:
    """The fields of one of several tuples."""
    fields = ()
    for field in gl.static_range(len(options[0])):
        value = options[0][field]
        for n in gl.static_range(1, len(options)):
            value = gl.where(index == n, options[n][field], value)
        fields += (value,)
    return fields


@gluon.jit
def _store_tile(
    total: gl.tensor, product: ProductArguments, part: gl.tensor, top: gl.tensor, left: gl.tensor, TILING: gl.constexpr
) -> None:
    lanes: gl.constexpr = min(32, TILING.width // 4)
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [32 // lanes, lanes], [TILING.warps, 1], [1, 0])
    row = gl.arange(0, TILING.height, gl.SliceLayout(1, layout))[:, None]
    column = left + gl.arange(0, TILING.width, gl.SliceLayout(0, layout))[None, :]
    stride, width = _multiple(product.out_stride, TILING.out_vector), _multiple(product.width, TILING.out_vector)
    start = _aligned(product.out, (part.to(gl.int64) * product.height + top) * stride, TILING.out_vector)
    inside = (row < product.height - top) & (column < width)
    gl.store(start + row * stride + column, gl.convert_layout(total, layout), inside)


@gluon.jit
def _run_job(
    index: gl.tensor, product: ProductArguments, terms: gl.tuple, FORM: gl.constexpr, TILING: gl.constexpr
) -> None:
    HEIGHT: gl.constexpr = TILING.height
    WIDTH: gl.constexpr = TILING.width
    ALONG_DEPTH: gl.constexpr = FORM ^ 1  # the left operand is unless it is transposed, and the right one if it is
    job = gl.program_id(0) - product.first_job
    across, down = gl.cdiv(product.width, WIDTH), gl.cdiv(product.height, HEIGHT)
    part, top, left = job // (across * down), job // across % down * HEIGHT, job % across * WIDTH
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 32, 2)
    buffers = (
        gl.allocate_shared_memory(gl.float32, (2, HEIGHT, PIECE), swizzled),
        gl.allocate_shared_memory(gl.float32, (2, WIDTH, PIECE), swizzled),
    )
    total = gl.zeros((HEIGHT, WIDTH), gl.float32, gl.NVMMADistributedLayout([3, 0], [TILING.warps, 1], [16, WIDTH, 8]))
    start = part * product.share  # counted from the start of the term
    for n in range(2):
        term = TermArguments(*_choose(terms, 2 * index + n))
        first = gl.maximum(start, 0)
        depths = (first, gl.minimum(start + product.share, term.depth) - first)
        if depths[1] > 0:
            rows, columns = (top, product.height - top), (left, product.width - left)
            a = _reader(term.left, term.left_stride, rows, depths, HEIGHT, ALONG_DEPTH & 1, TILING.left_vector)
            b = _reader(term.right, term.right_stride, columns, depths, WIDTH, ALONG_DEPTH & 2, TILING.right_vector)
            total = _add_term(total, a, b, buffers, ALONG_DEPTH)
        start -= term.depth
    if not ALONG_DEPTH & 1:  # back into order, after `_store`
        total = total.reshape(4, HEIGHT // 4, WIDTH).permute(1, 0, 2).reshape(HEIGHT, WIDTH)
    if not ALONG_DEPTH & 2:
        total = total.reshape(HEIGHT, 4, WIDTH // 4).permute(0, 2, 1).reshape(HEIGHT, WIDTH)
    _store_tile(total, product, part, top, left, TILING)


@gluon.jit
def grouped_products(products: gl.tuple, terms: gl.tuple, TILING: gl.constexpr) -> None:
    """A block for each job. Each product has two terms, and one that is absent has no depth."""
    index = 0
    for n in gl.static_range(1, len(products)):
        index += (gl.program_id(0) >= products[n][0]).to(gl.int32)
    product = ProductArguments(*_choose(products, index))
    for n in gl.static_range(len(TILING.forms)):
        if product.transposed == TILING.forms[n]:
            _run_job(index, product, terms, TILING.forms[n], TILING)


@gluon.jit
def add_parts(sums: gl.tuple) -> None:
    """Each sum is the addresses of its result and of its parts, their size and their number. The grid's second axis."""
    out, parts, size, count = _choose(sums, gl.program_id(1))
    if gl.program_id(0) * ADDED_AT_ONCE < size:
        layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])
        at = gl.program_id(0) * ADDED_AT_ONCE + gl.arange(0, ADDED_AT_ONCE, gl.SliceLayout(0, layout))
        total = gl.zeros((8, ADDED_AT_ONCE), gl.float32, layout)
        for first in range(0, count, 8):
            part = first + gl.arange(0, 8, gl.SliceLayout(1, layout))[:, None]
            inside = (part < count) & (at < size)[None, :]
            total += gl.load(parts + (part.to(gl.int64) * size + at[None, :]), inside, 0.0)
        gl.store(out + at, gl.sum(total, 0), at < size)
