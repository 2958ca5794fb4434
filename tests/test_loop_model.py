"""The cycle model, on loops that are small enough to work out by hand, and on a compiled kernel."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from bench.loop_model import estimate, replay
from bench.sass import Instruction, disassemble, resources, time_loop


def op(text, stall=1, **schedule):
    return Instruction(0, text, stall, **schedule)


def loop(*body):
    """The instructions 16 bytes apart, and a branch back that takes one cycle."""
    return [replace(each, address=16 * index) for index, each in enumerate([*body, op("BRA 0x0")])]


def test_a_lone_warp_takes_the_sum_of_its_stalls():
    found = replay(loop(op("FADD", 4), op("FMUL", 0), op("HMMA.16816", 9)), warps=1)
    assert found.cycles == 4 + 1 + 9 + 1
    assert found.causes == {"tensor": 9, "issue": 6}
    assert found.microseconds == 15 / 1755


@pytest.mark.parametrize("name, interval", [("HMMA.16816", 6), ("MUFU.EX2", 8), ("LOP3.LUT", 2)])
def test_a_pipe_takes_an_instruction_every_few_cycles(name, interval):
    body = loop(*[op(name)] * 10)
    assert replay(body, warps=1).cycles == replay(body, warps=4).cycles == 10 * interval


def test_the_fifth_warp_shares_a_scheduler_with_the_first():
    body = loop(*[op("FADD")] * 50, op("BAR.SYNC"))
    assert replay(body, warps=4).cycles == 51 + 20
    assert replay(body, warps=5).cycles == 2 * 52 - 1 + 20


@pytest.mark.parametrize(
    "text, latency, cause",
    [
        ("MUFU.EX2", 20, "mufu"),
        ("REDUX", 24, "redux"),
        ("LDS", 2 + 29, "shared memory"),
        ("LDS.128", 4 + 29, "shared memory"),
        ("LDSM.16.M88.4", 4 + 29, "shared memory"),
        ("LDG.E.64", 2 + 256 / 37 + 280, "global load"),
    ],
)
def test_a_result_is_waited_for_only_through_its_scoreboard(text, latency, cause):
    found = replay(loop(op(text, result_board=2), op("FADD", waits_for=(2,))), warps=1)
    assert found.cycles == pytest.approx(latency + 2)
    assert found.causes == pytest.approx({cause: latency - 1, "issue": 3})
    assert replay(loop(op(text, result_board=2), op("FADD", 10, waits_for=(3,))), warps=1).cycles == 12


def test_a_register_is_not_overwritten_before_a_store_has_read_it():
    found = replay(loop(op("STS", operand_board=0), op("MOV", waits_for=(0,))), warps=1)
    assert found.causes == {"operand read": 2 + 10 - 1, "issue": 3}


def test_a_barrier_waits_for_every_warps_stores():
    found = replay(loop(op("STS.128"), op("BAR.SYNC")), warps=4)
    assert found.cycles == 4 * 4 + 20 + 1
    assert found.causes == {"barrier": 34, "issue": 3}


def test_stores_cannot_outrun_the_link_to_l2():
    assert replay(loop(op("STG.E.128")), warps=1).cycles == pytest.approx(512 / 37 + 4 / 24)


def exchange(send="STG.E.STRONG.GPU"):
    retry = [op("LDG.E.STRONG.GPU", 15), op("BRA 0x10")]
    return loop(op("BRA 0x30"), *retry, op("FADD", 9), op(send))


def test_more_tiles_hide_a_message():
    round_trip = 1 + 9 + 2 + 128 / 37 + 1100  # the branch, the work, the memory pipe, the link and the latency
    found = replay(exchange(), warps=1)
    assert found.cycles == pytest.approx(round_trip)
    assert found.causes == pytest.approx({"message": round_trip - 12, "issue": 12})
    assert replay(exchange(), warps=1, tiles=4).cycles == pytest.approx(round_trip / 4)


def test_a_spin_on_a_blank_waits_for_no_message():
    reload = [op("LDG.E.STRONG.SYS", 15), op("BRA 0x10")]
    assert replay(loop(op("FADD", 9), op("BRA 0x40"), *reload, op("FADD", 9)), warps=1).cycles == 20


def test_the_trace_shows_where_the_warp_waits():
    found = replay(loop(op("LDS R1", result_board=0), op("FADD R2, R1", 4, waits_for=(0,), predicate="@P0")), warps=1)
    assert [row.split()[0] for row in found.trace().splitlines()] == ["cycle", "1", "35", "36"]
    assert [" ".join(row.split()) for row in found.trace(5).splitlines()[1:]] == [
        "35 30 shared memory 10 @P0 FADD R2, R1"
    ]
    assert str(found) == "an estimated 36 cycles a turn: shared memory 30, issue 6"


@pytest.mark.parametrize(
    "body, tiles, message", [([], 1, "0 instructions"), (exchange(), 0, "0 tiles"), (exchange("STG.E"), 1, "send")]
)
def test_what_cannot_be_replayed_is_refused(body, tiles, message):
    with pytest.raises(ValueError, match=message):
        replay(body, 1, tiles)


def test_the_time_loop_is_the_shortest_with_a_matrix_instruction():
    code = loop(op("FADD"), op("HMMA"), op("LDG"), op("BRA 0x20"), op("BRA 0x10"))
    assert time_loop(code) == code[1:5]
    assert time_loop(loop(op("FADD"))) == []


@triton.jit
def recur(H, W, steps, PRODUCT: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    h, w = tl.load(H + at), tl.load(W + at)
    for _ in range(steps):
        h = tl.sigmoid(tl.dot(h, w) if PRODUCT else h.to(tl.float32)).to(tl.float16)
    tl.store(H + at, h)


def compiled(product):
    matrix = torch.empty(32, 32, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")
    return recur.warmup(matrix, matrix, 5, product, grid=(1,))


def test_a_compiled_kernel(simulator):
    kernel = compiled(product=True)
    found, usage = estimate(kernel), resources(kernel)
    assert [line.instruction.text for line in found.lines] == usage.loop
    assert usage.mix["HMMA"] and 0 < usage.registers <= 255
    assert sum(found.causes.values()) == pytest.approx(found.cycles, rel=0.01)
    assert found.causes["barrier"] >= 15 * usage.mix["BAR"] > 0
    assert found.causes["shared memory"] > 0 and found.cycles > 8 * usage.mix["MUFU"]
    with pytest.raises(ValueError, match="no loop with a matrix"):
        estimate(compiled(product=False))


def test_the_decoded_schedule_is_consistent(simulator):
    code = disassemble(compiled(product=True).asm["cubin"])
    assert [each.address for each in code] == list(range(0, 16 * len(code), 16))
    occupied = {board for each in code for board in (each.result_board, each.operand_board)} - {None}
    assert {board for each in code for board in each.waits_for} == occupied
    assert any(each.result_board is not None for each in code if each.name == "LDG")
    assert all(each.result_board is None for each in code if each.name in ("STG", "STS", "BRA"))
