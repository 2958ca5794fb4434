"""The simulator against PyTorch on ordinary kernels, and against kernels with planted faults."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
import ptxsim
import pytest
import torch
import triton
import triton.language as tl
from ptxsim import cublas
from ptxsim.isa import TYPES
from ptxsim.values import from_float, to_float
from support import ON_GPU
from torch._subclasses import FakeTensorMode

from lstm_triton.measure.accuracy import relative_error

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="these faults would break a real GPU's context"),
    pytest.mark.usefixtures("simulator"),
]


def test_float16_conversions_match_numpy():
    every = np.arange(0x7C01, dtype=np.uint16)
    assert [to_float(int(bits), TYPES["f16"]) for bits in every] == every.view(np.float16).tolist()
    values = np.random.default_rng(0).standard_normal(5000) * np.logspace(-9, 6, 5000)
    with np.errstate(over="ignore"):
        assert [from_float(each, TYPES["f16"]) for each in values] == values.astype(np.float16).view(np.uint16).tolist()


@triton.jit
def matmul(A, B, C, M, N, K, PRECISION: tl.constexpr):
    m, n = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        a = tl.load(A + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        b = tl.load(B + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(C + m * N + n, total, (m < M) & (n < N))


@pytest.mark.parametrize("m, n, k", [(37, 45, 70), (48, 64, 128)])
@pytest.mark.parametrize(
    "dtype, precision, low, high",
    [
        (torch.float16, "ieee", 1e-4, 5e-4),
        (torch.bfloat16, "ieee", 1e-3, 4e-3),
        (torch.float32, "tf32x3", 0, 2e-6),
        (torch.float32, "tf32", 1e-4, 2e-3),
    ],
)
def test_matmul(m, n, k, dtype, precision, low, high):
    a, b, c = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype), torch.full((m, n), torch.nan, dtype=dtype)
    matmul[triton.cdiv(m, 32), triton.cdiv(n, 32)](a, b, c, m, n, k, precision)
    assert low <= relative_error(c, a.double() @ b.double()) < high


@triton.jit
def mixed(X, WHOLE, Y, n, divisor):
    k = tl.arange(0, 256)
    x, i = tl.load(X + k, k < n, -float("inf")), tl.load(WHOLE + k, k < n, 0)
    e = tl.exp(x - tl.max(x))
    y = tl.cumsum(e / tl.sum(e)) + tl.extra.cuda.libdevice.tanh(x) + tl.rsqrt(tl.abs(x) + 1)
    tl.store(Y + k, y + i // divisor + i % 7 + (i >> 2), k < n)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_reductions_and_integers(dtype):
    x, i, y = torch.randn(200), torch.randint(-99, 99, (200,), dtype=dtype), torch.empty(200)
    mixed[(1,)](x, i, y, 200, 5)
    whole = i.div(5, rounding_mode="trunc") + i.fmod(7) + (i >> 2)
    torch.testing.assert_close(y, x.softmax(0).cumsum(0) + x.tanh() + (x.abs() + 1).rsqrt() + whole)


@triton.jit
def reverse(X, SHARED: tl.constexpr, BARRIER: tl.constexpr):
    k = tl.arange(0, 128)
    asm: tl.constexpr = "{ .reg .b32 a; mov.b32 a, global_smem; mad.lo.s32 a, $1, 4, a; "
    tl.store(X + 128, tl.sum(tl.sum(tl.load(X + k)[:, None] + k[None, :], 1)))  # so that there is shared memory
    tl.debug_barrier()
    tl.inline_asm_elementwise(
        asm + "@$2 st.shared.b32 [a], $1; }", "=r,r,b", [k // 32, k % 32 == 0], tl.int32, False, 1
    )
    if BARRIER:
        tl.debug_barrier()
    tl.store(
        X + k,
        tl.inline_asm_elementwise(asm + "ld.shared.b32 $0, [a]; }", "=r,r", [SHARED - k // 32], tl.int32, False, 1),
    )


def test_shared_memory_faults():
    x = torch.ones(129, dtype=torch.int32)
    reverse[(1,)](x, 3, True)
    assert x[:128:32].tolist() == [3, 2, 1, 0]
    with pytest.raises(ptxsim.KernelFault, match="race"):
        reverse[(1,)](x, 3, False)
    with pytest.raises(ptxsim.KernelFault, match=r"out_of_bounds.*ld\.shared"):
        reverse[(1,)](x, 9999, True)


def test_out_of_bounds_names_the_source_line():
    with pytest.raises(ptxsim.KernelFault, match=r"out_of_bounds.*test_ptxsim\.py:\d+"):
        mixed[(1,)](torch.zeros(200), torch.zeros(200, dtype=torch.int32), torch.zeros(199), 200, 5)


@triton.jit
def pass_around(BOX, WAIT: tl.constexpr):
    me, blocks, value = tl.program_id(0), tl.num_programs(0), 0
    for step in range(8):
        tl.store(BOX + blocks * step + me, value + 1)
        value = tl.load(BOX + blocks * step + (me + 1) % blocks, volatile=True)
        if WAIT:
            while value == 0:
                value = tl.load(BOX + blocks * step + (me + 1) % blocks, volatile=True)


@pytest.mark.parametrize("wait", [True, False])
def test_a_missing_wait_gives_a_wrong_result(wait):
    box = torch.zeros(8, 4, dtype=torch.int32)
    pass_around[(4,)](box, wait, num_warps=1)
    assert (box[-1].tolist() == [8] * 4) == wait


def test_blocks_that_wait_must_all_be_resident(few_sms):
    few_sms(4)
    with pytest.raises(ptxsim.KernelFault, match="deadlock"):
        pass_around[(5,)](torch.zeros(8, 5, dtype=torch.int32), True, num_warps=1)
    with pytest.raises(ptxsim.KernelFault, match="does not fit"):
        pass_around[(5,)](torch.zeros(8, 5, dtype=torch.int32), True, num_warps=1, launch_cooperative_grid=True)


@triton.jit
def rotate(X, COUNTER, FIRST: tl.constexpr, WAIT: tl.constexpr, LAST: tl.constexpr):
    """Each step reads what the next block wrote, across a grid barrier of three parts."""
    me, blocks, k = tl.program_id(0), tl.num_programs(0), tl.arange(0, 128)
    leader: tl.constexpr = "{ .reg .pred p; .reg .b32 r; mov.u32 r, %tid.x; setp.ne.u32 p, r, 0; @p bra done; "
    signal: tl.constexpr = leader + "red.release.gpu.global.add.u32 [$1], 1; done: }"
    spin: tl.constexpr = leader + "spin: ld.acquire.gpu.global.u32 r, [$1]; setp.lt.u32 p, r, $2; @p bra spin; done: }"
    value = k * 0
    for step in range(32):
        tl.store(X + (blocks * step + me) * 128 + k, value + 1)
        if FIRST:
            tl.debug_barrier()
        tl.inline_asm_elementwise(signal, "=r,l", [COUNTER], tl.int32, False, 1)
        if WAIT:
            tl.inline_asm_elementwise(spin, "=r,l,r", [COUNTER, blocks * (step + 1)], tl.int32, False, 1)
        if LAST:
            tl.debug_barrier()
        value = tl.load(X + (blocks * step + (me + 1) % blocks) * 128 + k)


@pytest.mark.parametrize("missing", [None, "FIRST", "WAIT", "LAST"])
def test_a_grid_barrier_needs_all_of_its_parts(missing):
    x, counter = torch.zeros(32, 3, 128, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    rotate[(3,)](x, counter, **{part: part != missing for part in ("FIRST", "WAIT", "LAST")})
    assert counter.item() == 32 * 3
    assert bool((x[-1] == 32).all()) == (missing is None)


@triton.jit
def atomics(WHOLE, REAL, TICKETS):
    me, k = tl.program_id(0), tl.arange(0, 512)
    tl.store(TICKETS + me, tl.atomic_add(WHOLE, 1, sem="relaxed"))
    tl.atomic_max(WHOLE + 1, me - 2, sem="release")
    tl.atomic_min(WHOLE + 2, me - 2, sem="acquire")
    tl.atomic_or(WHOLE + 3, 1 << me)
    tl.atomic_add(REAL + k, k * 0.5)
    while tl.atomic_cas(WHOLE + 4, 0, 1) != 0:
        pass
    tl.atomic_xchg(WHOLE + 4, 0)


def test_atomics():
    whole, real, tickets = torch.zeros(5, dtype=torch.int32), torch.zeros(512), torch.zeros(6, dtype=torch.int32)
    atomics[(6,)](whole, real, tickets)
    assert whole.tolist() == [6, 3, -2, 63, 0]
    assert sorted(tickets.tolist()) == list(range(6))
    assert real.equal(torch.arange(512) * 3.0)
    with pytest.raises(ptxsim.KernelFault, match=r"out_of_bounds.*atom"):
        atomics[(1,)](whole, torch.zeros(508), tickets)
    whole[4] = 1  # a lock that nobody will release
    with pytest.raises(ptxsim.KernelFault, match="deadlock"):
        atomics[(2,)](whole, real, tickets)


@triton.jit
def one_instruction(X, Y, ASM: tl.constexpr):
    k = tl.arange(0, 32)
    tl.store(Y + k, tl.inline_asm_elementwise(ASM, "=r,r", [tl.load(X + k)], tl.int32, False, 1))


def run_asm(asm, words):
    """What `asm` leaves in $0 in the first lanes of a warp, given their $1."""
    x, y = np.resize(np.array(words, np.uint32), 32), np.zeros(32, np.uint32)
    tensors = [torch.from_numpy(each.view(np.int32)) for each in (x, y)]
    one_instruction[(1,)](*tensors, f"{{ .reg .pred p, q; {asm} }}", num_warps=1)
    return y[: len(words)].tolist()


@pytest.mark.parametrize(
    "asm, words, expected",
    [
        ("redux.sync.or.b32 $0, $1, -1;", [1, 6], [7, 7]),
        ("redux.sync.and.b32 $0, $1, -1;", [3, 6], [2, 2]),
        ("redux.sync.max.u32 $0, $1, -1;", [1, 0x80000000], [0x80000000] * 2),
        ("fma.rn.f16x2 $0, $1, $1, $1;", [0x3C004000], [0x40004600]),
        ("min.relu.s32 $0, $1, 5;", [0xFFFFFFFE, 3, 9], [0, 3, 5]),
        ("set.gt.u32.u32 $0, $1, 1;", [1, 2], [0, 0xFFFFFFFF]),
        ("set.gt.f32.s32 $0, $1, 1;", [1, 2], [0, 0x3F800000]),
        ("set.eq.u32.f16x2 $0, $1, $1;", [0x7FFF3C00], [0xFFFF]),
        ("setp.gt.u32 q, $1, 2; setp.gt.and.u32 p, $1, 1, !q; selp.b32 $0, 1, 0, p;", [1, 2, 3], [0, 1, 0]),
        ("setp.gt.u32 p|q, $1, 1; selp.b32 $0, 1, 0, q;", [1, 2], [1, 0]),
        ("cvt.rn.satfinite.f16x2.f32 $0, $1, 0f3F800000;", [0xFF800000, 0x7FC00000], [0xFBFF3C00, 0x7FFF3C00]),
        ("cvt.rn.tf32.f32 $0, $1;", [0x3F801000, 0x3F803000], [0x3F800000, 0x3F804000]),
        ("cvt.rna.tf32.f32 $0, $1;", [0x3F801000, 0x3F803000], [0x3F802000, 0x3F804000]),
        # Half of the lanes reach the barrier by way of a higher address.
        (
            ".reg .b32 r; mov.b32 r, $1; setp.eq.u32 p, r, 1; @p bra far; "
            "near: bar.sync 0; shfl.sync.bfly.b32 $0, r, 1, 31, -1; bra done; far: add.u32 r, r, 10; bra near; done:",
            [1, 2],
            [2, 11],
        ),
    ],
)
def test_instruction(asm, words, expected):
    if ("cvt.rn.tf32" in asm or "relu" in asm) and triton.runtime.driver.active.arch < 90:
        pytest.skip("new in sm_90")
    assert run_asm(asm, words) == expected


def test_movmatrix_transposes():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    result = run_asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", matrix.ravel().view(np.uint32))
    assert result == matrix.T.ravel().view(np.uint32).tolist()


def test_an_unknown_instruction_is_refused():
    with pytest.raises(NotImplementedError, match="brev"):
        run_asm("brev.b32 $0, $1;", [0])


@pytest.fixture
def install(simulator):
    yield ptxsim.install
    triton.runtime.driver.set_active(simulator)


@triton.jit
def square(X):
    at = X + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


def test_a_tall_tile_compiles_to_what_the_gpu_gets(install):
    install(arch=90)
    with pytest.raises(NotImplementedError, match="wgmma"):
        square[(1,)](torch.zeros(64, 64, dtype=torch.float16))


def test_sm_100(install):
    install(arch=100)
    a, b, c = torch.randn(32, 32).half(), torch.randn(32, 32).half(), torch.empty(32, 32)
    assert ".target sm_100" in matmul[1, 1](a, b, c, 32, 32, 32, "ieee").asm["ptx"]
    torch.testing.assert_close(c, a.float() @ b.float())


@triton.jit
def copy(pointers, n, SIZE: tl.constexpr):
    k = tl.arange(0, SIZE)
    tl.store(pointers[1] + k, tl.load(pointers[0] + k, k < n), k < n)


def copy_by_address(source, target, n, hooks=(None, None)):
    kernel = copy.warmup((torch.empty(1), torch.empty(1)), 3, 32, grid=(1,))
    kernel.run(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, *hooks, (source, target), n, "anything")


class Slotted:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor


def test_addresses_are_bounded_by_the_tensors_that_hold_them():
    with FakeTensorMode():
        fake = torch.empty(8)
    without_memory = [fake, torch.empty(8, device="meta"), torch._efficientzerotensor(8), torch.eye(2).to_sparse()]
    source, target = {"key": [(torch.arange(8.0),)]}, SimpleNamespace(inner=Slotted(torch.zeros(8)))
    addresses = source["key"][0][0][4:].data_ptr(), target.inner.tensor.data_ptr()
    copy_by_address(*addresses, 4)
    assert target.inner.tensor.tolist() == [4, 5, 6, 7, 0, 0, 0, 0]
    with pytest.raises(ptxsim.KernelFault, match=r"out_of_bounds.*ld\.global"):
        copy_by_address(*addresses, 5)
    copy_by_address(0, 0, 0)
    with pytest.raises(ptxsim.KernelFault, match="out_of_bounds"):
        copy_by_address(0, addresses[1], 1)
    del without_memory


def test_a_launch_keeps_no_tensor_alive_and_a_freed_one_faults():
    source, target = torch.ones(8), torch.zeros(8)
    address, alive = source.data_ptr(), weakref.ref(source)
    kernel = copy.warmup((source, target), 3, 32, grid=(1,))
    launch = (1, 1, 1, 0, None, kernel.packed_metadata, None, None, None, (address, target.data_ptr()), 8, 32)
    kernel.run(*launch)
    del source
    assert alive() is None
    with pytest.raises(ptxsim.KernelFault, match="out_of_bounds"):
        kernel.run(*launch)


def gemm(a, b, c, compute=cublas.COMPUTE_32F, scales=(1, 0), declared=True, **changes):
    """c = scales[0] * a @ b + scales[1] * c through the stand-in. Returns its status."""
    types = {torch.float32: cublas.R_32F, torch.float16: cublas.R_16F, torch.bfloat16: cublas.R_16BF}
    alpha, beta = (ctypes.byref(ctypes.c_float(each)) for each in scales)

    def matrix(name, tensor):
        return {name: tensor.data_ptr(), f"{name}_type": types[tensor.dtype], f"ld{name}": max(tensor.stride())}

    arguments = {"handle": torch.cuda.current_blas_handle(), "transa": a.stride(0) != 1, "transb": b.stride(0) != 1}
    arguments |= {"m": len(a), "n": b.shape[1], "k": len(b), "alpha": alpha, **matrix("a", a), **matrix("b", b)}
    arguments |= {"beta": beta, **matrix("c", c), "compute": compute, "algorithm": cublas.GEMM_DEFAULT}
    library = triton.runtime.driver.active.cublas
    function = type(library.cublasGemmEx)(ctypes.cast(library.cublasGemmEx, ctypes.c_void_p).value)  # ours to declare
    if declared:
        function.argtypes = cublas.ARGUMENT_TYPES
    calls = library.calls
    status = function(*(arguments | changes).values())
    assert library.calls == calls + 1
    return status


def by_columns(rows, columns, dtype=torch.float32):
    return torch.randn(columns, rows + 3).to(dtype).T[1 : rows + 1]


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    "dtype, result, compute, low, high",
    [
        (torch.float32, torch.float32, cublas.COMPUTE_32F_PEDANTIC, 0, 5e-7),
        (torch.float32, torch.float32, cublas.COMPUTE_32F_FAST_TF32, 1e-4, 5e-4),
        (torch.float16, torch.float16, cublas.COMPUTE_32F, 1e-4, 5e-4),
        (torch.bfloat16, torch.bfloat16, cublas.COMPUTE_32F, 1e-3, 2.5e-3),
        (torch.bfloat16, torch.float32, cublas.COMPUTE_32F, 0, 5e-7),
    ],
)
def test_cublas_products(transposed, dtype, result, compute, low, high):
    a = by_columns(20, 9, dtype).T if "a" in transposed else by_columns(9, 20, dtype)
    b = by_columns(7, 20, dtype).T if "b" in transposed else by_columns(20, 7, dtype)
    c = by_columns(9, 7, result)
    expected = 2 * a.double() @ b.double() - c.double()
    assert gemm(a, b, c, compute, scales=(2, -1)) == cublas.Status.SUCCESS
    assert low <= relative_error(c, expected) < high


def test_cublas_reads_only_what_it_needs():
    a, b, c = by_columns(3, 4), by_columns(4, 2), by_columns(3, 2).fill_(torch.nan)
    assert gemm(a, b, c) == cublas.Status.SUCCESS
    torch.testing.assert_close(c, a @ b)
    assert gemm(a.fill_(torch.nan), b, c.fill_(1), scales=(1, 3), k=0) == cublas.Status.SUCCESS
    assert (c == 3).all()


@pytest.mark.parametrize(
    "changes, status",
    [
        ({"lda": 2}, "INVALID_VALUE"),
        ({"ldb": 3}, "INVALID_VALUE"),
        ({"ldc": 2}, "INVALID_VALUE"),
        ({"k": 0, "ldb": 0}, "INVALID_VALUE"),
        ({"m": -1}, "INVALID_VALUE"),
        ({"transa": 3}, "INVALID_VALUE"),
        ({"a_type": cublas.R_16F}, "NOT_SUPPORTED"),
        ({"c_type": cublas.R_16F}, "NOT_SUPPORTED"),
        ({"a_type": cublas.R_16F, "b_type": cublas.R_16F, "compute": cublas.COMPUTE_32F_FAST_TF32}, "NOT_SUPPORTED"),
        ({"declared": False}, "NOT_INITIALIZED"),
        ({"n": 3}, "EXECUTION_FAILED"),
    ],
)
def test_cublas_refuses(changes, status):
    assert gemm(by_columns(3, 4), by_columns(4, 2), by_columns(3, 2), **changes) == cublas.Status[status]


def test_a_driver_that_executes_nothing_can_be_swapped_in_and_out(install):
    source, target, hooked = torch.ones(8), torch.zeros(8), []
    for execute in (False, True, False):
        install(arch=89, execute=execute)  # an architecture that no other test has loaded this kernel for
        copy_by_address(source.data_ptr(), target.zero_().data_ptr(), 8, hooks=(hooked.append, hooked.append))
        assert target.equal(source) == execute
        c = by_columns(3, 2).zero_()
        assert gemm(by_columns(3, 4), by_columns(4, 2), c) == cublas.Status.SUCCESS
        assert bool(c.any()) == execute
    assert len(hooked) == 6
