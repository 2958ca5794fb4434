from hypothesis import given, settings
from hypothesis import strategies as st

from lstm_triton.kernels.plan import make_plan

cells = st.sampled_from(["lstm", "lstm_peephole", "gru", "rnn_tanh"])


@settings(max_examples=500)
@given(cells, st.integers(1, 1024), st.integers(1, 100_000), st.integers(1, 2), st.booleans(), st.integers(1, 200))
def test_a_resident_plan_covers_the_layer_and_fits_the_device(cell, hidden, batch, directions, half, sms):
    plan = make_plan(cell, hidden, batch, directions, False, False, half, sms)
    assert plan.family == "resident" or (hidden > 128 and sms < -(-hidden // 16))
    if plan.family == "resident":
        tiling, (across, together) = plan.tiling, plan.grid
        assert hidden <= tiling.blocks * tiling.units <= tiling.chunks * tiling.chunk
        assert (plan.groups - 1) * tiling.samples * tiling.tiles < batch
        assert tiling.blocks == 1 or across * together <= sms


@given(cells, st.integers(1, 1024), st.booleans())
def test_a_layer_has_few_size_classes(cell, hidden, half):
    assert len({make_plan(cell, hidden, batch, 1, False, False, half, 132).tiling for batch in range(1, 3000, 7)}) <= 4
