"""Which calls get our own products, and in what tiles."""

import torch

from ...call import Signature
from .sizes import SmallTile

MOST_SMALL_ROWS = 4096  # of steps times batch: above this, the products go to cuBLAS at any width
MOST_SHORT_TILES = 128  # of W_hh: about one for each SM

# The projection has many tiles and little depth. The gradients have few tiles and much depth, so their warps split it.
PROJECTION_TILE = SmallTile(rows=32, columns=64, piece=32, splits=1)
SHORT_TILE = SmallTile(rows=32, columns=32, piece=64, splits=4)
TALL_TILE = SHORT_TILE._replace(rows=64)


def gradient_tile(signature: Signature) -> SmallTile:
    """Short tiles spread a narrow layer over more SMs, and tall ones read a quarter less for each result.

    Exact float32 has no registers for a tall one, and a single step waits for dx, which has few tiles.
    """
    s = signature
    is_narrow = s.directions * s.cell.gates * SHORT_TILE.within(s.hidden, s.width) <= MOST_SHORT_TILES
    return SHORT_TILE if is_narrow or s.exact or s.one_step else TALL_TILE


def _slows_cublas(signature: Signature) -> bool:
    """Its Hopper kernels need rows of whole 16 bytes.

    On an H200, TF32 products of 1.2e9 multiplications took 34 to 49 us without them, and of 2.1e9 with them 21 to 28.
    """
    s = signature
    return s.dtype == torch.float32 and not s.exact and s.features % 4 > 0 and s.width % 4 > 0


def most_rows_of_small_call(signature: Signature) -> int:
    """Up to here a layer's products take two launches of ours; beyond, cuBLAS's speed is worth its host time.

    At the bound ours take an estimated 30 us more on the GPU, and cuBLAS takes four launches more on the host.
    A tile of a weight's gradient runs through all the rows, so their number is bounded however narrow the layer is.
    """
    s = signature
    most_multiplications = 2**29 * (3 if _slows_cublas(s) else 1)
    return min(MOST_SMALL_ROWS, most_multiplications // (s.cell.gates * s.hidden * max(s.features, s.width)))
