"""The blocks of a cluster write their messages straight into each other's shared memory.

For each tile a block has two slots, and message n goes to slot n % 2. Each slot has an `mbarrier` that counts the
bytes that have come, and that its readers wait on. As with the mailboxes, a slot is never overwritten early as long as
sends and receives alternate, with a block barrier between reading a message and sending the next.

Triton knows nothing of this. The kernel is compiled for single blocks and launched in clusters, with more shared
memory than Triton asked for: the barriers and then the slots, which start as zeros, are at its end.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import shared_memory

BARRIER_BYTES = gl.constexpr(128)  # of all the barriers, eight bytes each
_STORE = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"


class Slots(NamedTuple):
    start: gl.tensor  # the address of the first barrier
    message_bytes: gl.tensor  # that a block receives from all the blocks together
    used: gl.tensor  # samples of a tile


@gluon.constexpr_function
def region_bytes(slot_bytes: int, tiles: int) -> int:
    return BARRIER_BYTES.value + 2 * tiles * slot_bytes


@gluon.jit
def wait_for_cluster() -> None:
    ptx: gl.constexpr = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
    gl.inline_asm_elementwise(ptx, "=r", [], gl.int32, False, 1)


@gluon.jit
def open_slots(used: gl.tensor, sample_bytes: gl.constexpr, SLOT: gl.constexpr, TILING: gl.constexpr) -> Slots:
    """Every block sends every block `sample_bytes` for each sample that is `used`."""
    BYTES: gl.constexpr = region_bytes(SLOT, TILING.tiles)
    THREADS: gl.constexpr = 32 * TILING.warps
    end_ptx: gl.constexpr = (
        "{ .reg .b32 n; mov.u32 n, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, n; }"
    )
    start = gl.inline_asm_elementwise(end_ptx, "=r", [], gl.int32, False, 1) - BYTES
    slots = Slots(start, TILING.blocks * sample_bytes * used, used)

    thread = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [TILING.warps], [0]))
    for first in range(BARRIER_BYTES, BYTES, 4 * THREADS):
        shared_memory.store(start + first + 4 * thread, 0, 0 * thread, 1)
    ptx: gl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $3, 0; @p mbarrier.init.shared.b64 [$1], 1;
        @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2; fence.mbarrier_init.release.cluster; }"""
    operands = [start + 8 * thread, slots.message_bytes, (thread < 2 * TILING.tiles).to(gl.int32)]
    gl.inline_asm_elementwise(ptx, "=r,r,r,r", operands, gl.int32, False, 1)
    wait_for_cluster()
    return slots


@gluon.jit
def slot_of(slots: Slots, tile: gl.tensor, message: gl.tensor, SLOT: gl.constexpr) -> gl.tuple:
    """Its offset from `slots.start`, and its barrier's."""
    index = 2 * tile + (message & 1)
    return BARRIER_BYTES + index * SLOT, 8 * index


@gluon.jit
def start_in(slots: Slots, block: gl.tensor) -> gl.tensor:
    """What `slots.start` is in another block of the cluster."""
    return gl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [slots.start, block], gl.int32, True, 1
    )


@gluon.constexpr_function
def _word_ptx() -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p {_STORE}.b32 [$1], $4, [$2]; }}"


@gluon.jit
def send_words(at: gl.tensor, barrier: gl.tensor, mask: gl.tensor, words: gl.tensor) -> None:
    gl.inline_asm_elementwise(_word_ptx(), "=r,r,r,r,r", [at, barrier, mask.to(gl.int32), words], gl.int32, False, 1)


@gluon.constexpr_function
def _product_ptx() -> tuple[str, str]:
    """Operands: four each of an unused result, the address, the barrier, whether to send, and the values."""
    stores = [
        f"setp.ne.b32 p, ${12 + k}, 0; @p {_STORE}.v2.b32 [${4 + k}], {{${16 + k}, ${18 + k}}}, [$8];" for k in (0, 1)
    ]
    return f"{{ .reg .pred p; {' '.join(stores)} }}", ",".join(["=r"] * 4 + ["r"] * 16)


@gluon.jit
def send_product(at: gl.tensor, barrier: gl.tensor, mask: gl.tensor, product: gl.tensor) -> None:
    """Of an mma's result. Rows n and n + 8 of a column go side by side, to the address of the first."""
    operands = [at, barrier, mask.to(gl.int32), product]
    gl.inline_asm_elementwise(_product_ptx()[0], _product_ptx()[1], operands, gl.int32, False, 4)


@gluon.jit
def await_message(slots: Slots, tile: gl.tensor, message: gl.tensor, SLOT: gl.constexpr) -> gl.tensor:
    """Returns its address. One thread then sets the barrier for the slot's next message.

    The blocks of a cluster always run together, so the wait needs no limit.
    """
    ptx: gl.constexpr = """{ .reg .pred p; .reg .b32 thread;
        again: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni again;
        mov.u32 thread, %tid.x; setp.eq.u32 p, thread, 0; @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $3; }"""
    slot, barrier = slot_of(slots, tile, message, SLOT)
    operands = [slots.start + barrier, (message >> 1) & 1, slots.message_bytes]
    gl.inline_asm_elementwise(ptx, "=r,r,r,r", operands, gl.int32, False, 1)
    return slots.start + slot
