"""The simulator against PyTorch on ordinary kernels, and against kernels with planted faults."""

import numpy as np
import ptxsim
import pytest
import torch
import triton
import triton.language as tl
from ptxsim.isa import TYPES
from ptxsim.values import from_float, to_float
from support import ON_GPU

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
def count(X):
    tl.atomic_add(X, 1)


def test_an_unknown_instruction_is_refused():
    with pytest.raises(NotImplementedError, match="atom"):
        count[(1,)](torch.zeros(1, dtype=torch.int32))
