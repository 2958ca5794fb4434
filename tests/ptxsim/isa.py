"""The encoded instruction set that `assemble` writes and the interpreter reads."""

from enum import IntEnum

# Columns of an encoded instruction. Its target registers start at OPERANDS and its sources follow them.
OPCODE, GUARD, TYPE, SOURCE_TYPE, MODE, TARGETS, SOURCES, OFFSET, OPERANDS = range(9)
COLUMNS = OPERANDS + 68  # a wgmma's results and three sources

Op = IntEnum(
    "Op",
    """bra exit bar trap nothing
    mov parameter pack unpack selp bitand bitor bitxor bitnot lop3 prmt shl shr shf_l shf_r bfe bfi popc
    add sub mul mad mad_wide mad_hi div rem neg abs min max
    min_nan max_nan copysign ex2 lg2 tanh sqrt rsqrt rcp setp set cvt
    shfl vote redux movmatrix mma
    ld st atom ldmatrix stmatrix wgmma cp_async cp_commit cp_wait
    mapa st_async mbarrier_init mbarrier_expect mbarrier_wait""",
)
Test = IntEnum("Test", "eq ne lt le gt ge nan num", start=0)
UNORDERED = 8  # added to a Test
# The OFFSET of a comparison is the Op that joins it with a predicate, negated if the predicate is.
Rounding = IntEnum("Rounding", "rn rna rni rzi rmi rpi sat", start=0)
FINITE = 1  # OFFSET of a conversion with .satfinite
Atomic = IntEnum("Atomic", "add min max and_ or_ xor inc exch cas", start=0)
Shuffle = IntEnum("Shuffle", "idx up down bfly", start=0)
Vote = IntEnum("Vote", "any all ballot", start=0)
Space = IntEnum("Space", "plain polled shared", start=0)
FLUSH = 1  # MODE of float arithmetic with .ftz, and of integer arithmetic with .relu

# Why a warp stopped. Everything from `trap` on is a fault.
Stop = IntEnum("Stop", "barrier poll signal exit trap misaligned out_of_bounds race no_mbarrier runaway")

# A type is its width in bits plus these flags.
WIDTH, SIGNED, FLOAT, BRAIN, TENSOR_FLOAT, PAIR = 127, 128, 256, 512, 1024, 2048
F32 = FLOAT | 32
TYPES = {"pred": 1, "f16": FLOAT | 16, "f32": F32, "f64": FLOAT | 64, "bf16": FLOAT | BRAIN | 16}
TYPES |= {kind + str(bits): bits | (SIGNED if kind == "s" else 0) for kind in "bus" for bits in (8, 16, 32, 64)}
TYPES |= {f"{name}x2": TYPES[name] | PAIR for name in ("f16", "bf16", "f32")}
TYPES["tf32"] = F32 | TENSOR_FLOAT

# Columns of a warp's state; the last 32 hold each lane's program counter. ARRIVED is the lanes at a barrier,
# and FOR_CLUSTER says that it is the whole cluster's.
WARP, EPOCH, STORED, POLLED, FAULT_AT, COPIES, GROUP, ARRIVED, FOR_CLUSTER, LANE_PCS = range(10)

POISON = 0x7FC1_7FC1_7FC1_7FC1  # NaN in every float format
