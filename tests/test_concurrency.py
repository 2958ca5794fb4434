"""Threads, streams, graphs, other devices and huge tensors. All but the threads need a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support import ON_GPU, assert_identical, assert_within, check, make, sequence, sized, state
from torch import distributed

import lstm_triton
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, rnn_tf32

pytestmark = pytest.mark.usefixtures("kernels")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def test_two_threads_on_their_own_streams():
    """On a GPU, each launch wants most of the device, and the two would starve each other unless cooperative."""
    modules = [make("lstm", sized(129, 768)) for _ in range(2)]
    inputs = [sequence(module, sized(3, 50), sized(2, 16)) for module in modules]
    wanted = list(map(evaluate, modules, inputs))
    before = torch.backends.cuda.matmul.fp32_precision

    def work(module, x, want):
        if ON_GPU:
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else nullcontext():
            for _ in range(sized(2, 50)):
                assert_identical(evaluate(module, x), want)

    # A CPU matmul's rounding depends on its thread count, which a new thread does not inherit.
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as pool:
        list(pool.map(work, modules, inputs, wanted))
    assert torch.backends.cuda.matmul.fp32_precision == before


@needs_gpu
@pytest.mark.parametrize("hidden, precision", [(64, "tf32"), (512, "tf32"), (512, "float16"), (64, "float32")])
def test_cuda_graph_replays(hidden, precision):
    module = make("lstm", hidden, precision, bidirectional=True)
    x, lengths = sequence(module, 9, 16).requires_grad_(), torch.full((16,), 9, device="cuda")

    def step():
        y = module(x, lengths=lengths)[0]
        return dict(enumerate([y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], y)]))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with rnn_tf32(precision == "tf32"), torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for _ in range(3):
            x.data.normal_()
            lengths.random_(0, 10)
            graph.replay()
            assert_identical(captured, step())
    torch.cuda.synchronize()


@needs_gpu
def test_reduce_overhead():
    module = make("lstm", 256)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(module, mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            x = sequence(module, 9, 16)
            assert_within(evaluate(compiled, x), evaluate_in_float64(module, x), TOLERANCES["tf32"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    module = make("lstm", 256, device="cuda:1")
    check(module, "tf32", sequence(module, 9, 16), state(module, 16))
    assert torch.cuda.current_device() == 0


def _overlap_collectives(rank, store):
    torch.cuda.set_device(rank)
    distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    module, payload = make("lstm", 1024, "float16"), torch.ones(1 << 26, device="cuda")
    x = sequence(module, 50, 16)
    want = evaluate(module, x)
    for _ in range(20):
        pending = distributed.all_reduce(payload, distributed.ReduceOp.MAX, async_op=True)
        assert_identical(evaluate(module, x), want)
        pending.wait()
    distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_collective_beside_a_resident_kernel(tmp_path):
    assert torch.multiprocessing.spawn(_overlap_collectives, (tmp_path / "store",), 2) is None


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("hidden", [128, 256])
def test_buffers_above_two_to_the_31_elements(hidden):
    """Samples are independent, so the last few, which lie furthest into every buffer, must match a small call."""
    if torch.cuda.mem_get_info()[0] < 22 * 2**30:
        pytest.skip("needs 22 GiB of free GPU memory")
    module, batch = make("lstm", hidden, "float16"), 9 * 2**19 // hidden // 4
    x = sequence(module, 512, batch).requires_grad_()
    assert x.shape[0] * batch * 4 * hidden > 2**31

    def last_samples(x):
        y = module(x)[0][:, -3:]
        return {"y": y, "dx": torch.autograd.grad(y, x, y)[0][:, -3:]}

    got = last_samples(x)
    module.double()
    with lstm_triton.use_backend("reference"):
        assert_within(got, last_samples(x[:, -3:].detach().double().requires_grad_()), TOLERANCES["float16"])
