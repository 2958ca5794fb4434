"""Plans for the streamed kernels."""

from ...call import Signature
from .sizes import Plan, Product, Streamed, cdiv

PIECE_BYTES, PIECE_STAGES = 24 * 1024, 4  # a streamed product buffers three pieces, within sm_86's 99 KB
BARRIER_BYTES = 80 * 1024  # what an SM could read from L2 while it waits at a grid barrier


def streamed_tilings(signature: Signature, sms: int) -> tuple[Streamed, Streamed]:
    """Beyond 32 samples `tl.dot` becomes `wgmma` or `tcgen05`, whose operands Triton can overwrite in flight."""
    s, room = signature, max(1, sms // signature.directions)
    # Each tile of samples reads the weights again, which only pays while there are idle SMs to do it.
    samples = 16 if 2 * cdiv(s.hidden, 16) <= room else 32
    warps = 8 if samples == 32 and s.cell.peepholes else 4  # peepholes take more registers than four would have
    return Streamed(samples, 16, 32 if s.exact else 64, warps, room), Streamed(32, 32, 32, 8, room)


def tile_count(tiling: Streamed, hidden: int, batch: int) -> int:
    return cdiv(batch, tiling.samples) * cdiv(hidden, tiling.units)


def _product(
    s: Signature,
    tiling: Streamed,
    gates: int,
    width: int,
    depth: int,
    of_projection: bool,
    first_row: int,
    transposed: bool,
) -> Product:
    parts, columns, share = 1 + s.exact, tiling.units, depth
    value_bytes = parts * s.dtype.itemsize
    # A deep product with one gate has few tiles, and each reads much for little. Wider tiles that share the depth fill
    # the device and read less, for one more barrier and the partial sums.
    if gates == 1 and (tiling.samples + columns) * depth * value_bytes > 2 * BARRIER_BYTES:
        splits = min(tiling.sms // cdiv(width, 4 * columns), depth // 128, 16)
        if splits > 1:
            columns, share = 4 * columns, cdiv(depth, 16 * splits) * 16
    piece, lines = 16, tiling.samples + (columns << (gates - 1).bit_length())
    while piece < min(share, 128) and lines * 2 * piece * value_bytes <= PIECE_BYTES:
        piece *= 2
    sharing = (columns, cdiv(depth, share), share, piece, PIECE_STAGES)
    return Product(gates, width, depth, of_projection, first_row, transposed, parts, not s.one_step, *sharing)


def step_products(signature: Signature, tiling: Streamed, backward: bool) -> list[Product]:
    """In the order in which a step takes them. Backward starts with the first matmul of the step that follows."""
    s, first_row, matrices = signature, 0, []
    for stage in s.cell.stages:
        matrices.append((stage.gates, s.hidden, s.width, False, first_row))
        first_row += stage.gates * s.hidden
    matrices += [(1, s.width, s.hidden, True, 0)] * s.projected
    if backward:
        turned = matrices[:1] + matrices[:0:-1]
        matrices = [(1, depth, gates * width, of_projection, row) for gates, width, depth, of_projection, row in turned]
    return [_product(s, tiling, *each, backward) for each in matrices]


def product_tiles(product: Product, tiling: Streamed, batch: int) -> int:
    return cdiv(batch, tiling.samples) * cdiv(product.width, product.columns) * product.splits


def streamed_plan(tiling: Streamed, signature: Signature, batch: int, reason: str) -> Plan:
    """Blocks that wait for each other must all be running, so each takes several tiles if need be."""
    s, tiles = signature, tile_count(tiling, signature.hidden, batch)
    products = step_products(s, tiling, False) + step_products(s, tiling, True)
    blocks = min(tiling.sms, max(tiles, *[product_tiles(each, tiling, batch) for each in products]))
    return Plan(tiling, (blocks, s.directions), reason, s.one_step and len(s.cell.stages) == 1 and not s.projected)


def _lines_read(tiling: Streamed, signature: Signature, batch: int) -> int:
    """Of the operand and of W_hh, by the busiest block in a step. That is what a streamed step waits for."""
    rounds = cdiv(tile_count(tiling, signature.hidden, batch), tiling.sms)
    return rounds * (tiling.samples + signature.cell.gates * tiling.units)


def best_streamed_plan(signature: Signature, batch: int, sms: int, reason: str) -> Plan:
    tiling = min(streamed_tilings(signature, sms), key=lambda each: _lines_read(each, signature, batch))
    return streamed_plan(tiling, signature, batch, reason)
