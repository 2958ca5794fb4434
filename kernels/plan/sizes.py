"""What a plan consists of."""

from collections.abc import Callable
from typing import NamedTuple


class Limits(NamedTuple):
    """What the plans need to know of a device."""

    sms: int
    shared_bytes: int  # of one block
    is_hopper: bool
    clusters: Callable[[int], int]  # how many clusters of that many blocks run at once


class Resident(NamedTuple):
    """Compile-time sizes of the resident kernels. In a kernel it is TILING."""

    blocks: int  # that share a layer's hidden units
    units: int  # in a block
    samples: int  # in a tile
    tiles: int  # that a block takes turns on
    chunks: int  # the width, padded, is chunks * chunk
    chunk: int
    warps: int
    splits: int = 1  # warps that share a forward dot product
    directions_in_turn: bool = False  # the device holds only one at a time
    # When a block starts to read the next tile's mailbox: "before the product" of this tile, "after the product", or
    # with "" not until that tile's turn.
    peeks: str = ""
    ahead: int = 3  # steps between the prefetch of a row and its use: enough to cover a read from HBM
    in_cluster: bool = False  # the blocks write into each other's shared memory
    parked: int = 0  # pieces of W_hh, each [units, chunk], that a block keeps in shared memory
    loads_first: bool = False  # the next turn's rows are loaded before the product, and not after the send
    layers: int = 1  # the most that run side by side, as a wavefront

    @property
    def uses_mailboxes(self) -> bool:
        return self.blocks > 1 and not self.in_cluster


class Relay(NamedTuple):
    """Compile-time sizes of the product between two layers of a wavefront. In a kernel it is RELAY."""

    backward: bool
    depth: int
    width: int
    stride: int  # between the operand's rows
    pieces: int  # of the depth
    columns: int  # in a block
    blocks: int  # in a group, which has all the columns
    warps: int


class Streamed(NamedTuple):
    """Compile-time sizes of the streamed kernels."""

    samples: int  # in a tile
    units: int
    depth: int  # that a single step multiplies at a time
    warps: int
    sms: int  # that a direction may use


class Product(NamedTuple):
    """One matmul of a streamed step, from [batch, depth] to [batch, gates, width], and how the blocks share it."""

    gates: int
    width: int
    depth: int
    of_projection: bool  # the matrix is W_hr, and not W_hh
    first_row: int  # of the matrix
    transposed: bool  # the depth runs along the matrix's rows, as it does backward
    parts: int  # that stand for each value: two for exact float32
    copied: bool  # the pass reads the weights from a copy that it makes first
    columns: int  # of a tile, in each gate
    splits: int  # tiles that share the depth, and leave partial sums
    share: int  # of the depth, for each of them
    piece: int  # of the depth, multiplied at a time
    stages: int  # of the pipeline that loads the pieces


class SmallTile(NamedTuple):
    """The part of a small call's product that a block takes at a time. In a kernel it is TILE."""

    rows: int
    columns: int
    piece: int  # of the depth, multiplied at a time
    splits: int  # warps that share a piece, each with a partial sum for the whole tile

    def within(self, height: int, width: int) -> int:
        return cdiv(height, self.rows) * cdiv(width, self.columns)


class Plan(NamedTuple):
    tiling: Resident | Streamed
    grid: tuple[int, int]  # the second is the number of directions that run at once
    reason: str
    single_step: bool = False  # forward is one launch that also projects the input
    grouped: bool = False  # a large call's products go to the grouped kernel, and not to cuBLAS
    layers: int = 1  # that run side by side, each on a grid like this one
    relay_rows: int = 0  # more such grids, for the relay between each two of them

    @property
    def groups(self) -> int:
        """Of resident blocks. A group works on the same samples."""
        assert isinstance(self.tiling, Resident)
        return self.grid[0] // self.tiling.blocks

    @property
    def family(self) -> str:
        return "resident" if isinstance(self.tiling, Resident) else "stepwise" if self.single_step else "streamed"


def cdiv(a: int, b: int) -> int:
    return -(-a // b)
