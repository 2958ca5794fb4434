"""Our own products: their tiles, the grids that must cover them, and which calls get them."""

import pytest
from support import check, make, sequence, state

from lstm_triton.explanation import prepare_call
from lstm_triton.kernels.plan.products import SHORT_TILE, TALL_TILE, gradient_tile, most_rows_of_small_call


def signature_of(module, x):
    return prepare_call(module, x)[1].signature


@pytest.mark.parametrize(
    "kind, hidden, features, steps, batch, tile, options",
    [
        ("lstm", 20, 5, 3, 70, SHORT_TILE, {}),  # dx has the most tiles, and the biases have over 64 partial sums
        ("gru", 20, 101, 29, 5, SHORT_TILE, {"batch_first": True}),  # a piece spans many steps
        ("lstm", 129, 261, 15, 9, TALL_TILE, {"bidirectional": True}),  # W_ih has the most tiles
        ("projected", 1100, 5, 2, 33, TALL_TILE, {}),
    ],
)
def test_ragged_tiles_of_several_pieces(kind, hidden, features, steps, batch, tile, options, kernels):
    module = make(kind, hidden, features=features, **options)
    x = sequence(module, steps, batch)
    assert gradient_tile(signature_of(module, x)) == tile
    check(module, "tf32", x, state(module, batch))


@pytest.mark.parametrize(
    "features, hidden, precision, is_small",
    [(650, 650, "tf32", True), (648, 650, "tf32", False), (650, 648, "tf32", False), (650, 650, "float16", False)],
)
def test_only_widths_that_slow_cublas_stay_small_for_longer(features, hidden, precision, is_small, kernels):
    module = make("lstm", hidden, precision, features)
    assert (most_rows_of_small_call(signature_of(module, sequence(module, 2, 1))) >= 700) == is_small
