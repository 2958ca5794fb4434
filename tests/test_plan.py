from itertools import product

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lstm_triton import LSTM
from lstm_triton.definitions import CELLS
from lstm_triton.explanation import prepare_call
from lstm_triton.kernels.plan import Limits, make_plan, relay_of, step_products

cells = st.sampled_from([cell for cell in CELLS.values() if len(cell.stages) == 1])
PLAIN = prepare_call(LSTM(1, 1), torch.zeros(2, 1, 1))[1].signature._replace(exact=False)


def signature(cell, hidden, directions=1, **facts):
    return PLAIN._replace(cell=cell, hidden=hidden, width=hidden, directions=directions, **facts)


def device(sms, shared_bytes=232448, clusters=False):
    return Limits(sms, shared_bytes, clusters, lambda blocks: min(sms, 16) // blocks * max(sms // 16, 1))


devices = st.builds(device, st.integers(2, 200), st.sampled_from([101376, 166912, 232448]), st.booleans())


@settings(max_examples=500)
@given(cells, st.integers(1, 1500), st.integers(1, 100_000), st.integers(1, 2), devices)
def test_a_plan_covers_the_layer_and_fits_the_device(cell, hidden, batch, directions, limits):
    plan, sms = make_plan(signature(cell, hidden, directions), batch, limits), limits.sms
    tiling, (across, together) = plan.tiling, plan.grid
    assert plan.family == make_plan(signature(cell, hidden, directions), 1, limits).family
    if plan.family == "resident":
        assert hidden <= tiling.blocks * tiling.units <= tiling.chunks * tiling.chunk
        assert (plan.groups - 1) * tiling.tiles * (1 if tiling.in_cluster else tiling.samples) < batch
        assert not tiling.uses_mailboxes or across * together <= sms
        assert not tiling.in_cluster or (limits.is_hopper and tiling.blocks <= min(sms, 16))
        assert together == directions or tiling.directions_in_turn
    else:
        assert hidden > 1024 or (hidden > 128 and sms < -(-hidden // 16))
        assert 0 < across * together <= sms
        for backward in (False, True):
            (matmul,) = step_products(signature(cell, hidden, directions), tiling, backward)
            assert matmul.gates * matmul.width * matmul.depth == cell.gates * hidden**2
            assert (matmul.splits - 1) * matmul.share < matmul.depth <= matmul.splits * matmul.share


@given(cells, st.integers(1, 1024), st.integers(1, 9))
def test_a_layer_has_few_size_classes(cell, hidden, layers):
    s, limits = signature(cell, hidden, layers=layers), device(132, clusters=True)
    assert len({make_plan(s, batch, limits).tiling for batch in range(1, 3000, 7)}) <= 4 + (layers > 1)


@settings(max_examples=500)
@given(cells, st.integers(1, 600), st.integers(1, 200), st.integers(2, 12), devices)
def test_a_wavefront_fits_the_device_and_has_whole_relays(cell, hidden, batch, layers, limits):
    s = signature(cell, hidden, layers=layers)
    plan = make_plan(s, batch, limits)
    assert (plan.layers > 1) == (getattr(plan.tiling, "layers", 1) > 1)
    if plan.layers > 1:
        assert plan.layers <= plan.tiling.layers <= layers and plan.groups * plan.tiling.samples >= batch
        assert plan.grid[0] * (plan.layers + (plan.layers - 1) * plan.relay_rows) <= limits.sms
        for relay in (relay_of(s, plan.tiling, backward) for backward in (False, True)):
            assert relay.width <= relay.blocks * relay.columns and relay.blocks <= plan.grid[0] * plan.relay_rows


def test_a_larger_batch_never_runs_more_layers_at_once():
    for name, hidden in product(("lstm", "gru"), (20, 40, 64, 100, 128, 256, 384, 512)):
        s = signature(CELLS[name], hidden, layers=4)
        at_once = [make_plan(s, batch, device(132)).layers for batch in range(1, 200)]
        assert at_once == sorted(at_once, reverse=True) and at_once[0] > at_once[-1] == 1, (name, hidden)


def test_a_default_plan_does_not_ask_the_device_about_clusters():
    """Asking compiles a kernel."""
    limits = device(132, clusters=True)._replace(clusters=None)
    assert make_plan(signature(CELLS["lstm"], 256), 32, limits).tiling.uses_mailboxes
