"""What `Recurrent` fuses, against the Python loop in float64."""

import copy

import pytest
import torch
from support import DEVICE, DTYPES, assert_identical, assert_within, sized
from torch import nn
from torch.nn import functional as F
from user_cells import BATCH, FEATURES, HIDDEN, STEPS, Cell, check, elman, inputs, layer_of, randn, simple

import lstm_triton
from lstm_triton import cells
from lstm_triton.measure.accuracy import TOLERANCES, evaluate, evaluate_in_float64, relative_error, rnn_tf32

H = HIDDEN
LENGTHS = torch.tensor([4, 0, 2])
RESET = torch.tensor([[0, 0, 1], [1, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.optional)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("extras", [{}, {"lengths": LENGTHS}, {"lengths": LENGTHS, "reset": RESET}], ids=len)
def test_the_loop_is_that_of_lstm(batch_first, extras):
    lstm, cell = lstm_triton.LSTM(FEATURES, H, batch_first=batch_first).double(), nn.LSTMCell(FEATURES, H).double()
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in lstm.state_dict().items()})
    x, state = torch.randn(STEPS, BATCH, FEATURES).double(), torch.randn(2, BATCH, H).double()
    if batch_first:
        x, extras = x.transpose(0, 1), {name: each.t() for name, each in extras.items()}
    output, final = lstm_triton.Recurrent(cell, batch_first)(x, tuple(state), **extras)
    want, (h_n, c_n) = lstm(x, tuple(state[:, None]), **extras)
    torch.testing.assert_close((output, *final), (want, h_n[0], c_n[0]))


def test_reverse_is_the_second_direction_of_gru():
    gru, cell = lstm_triton.GRU(FEATURES, H, bidirectional=True), nn.GRUCell(FEATURES, H)
    cell.load_state_dict({name: getattr(gru, f"{name}_l0_reverse") for name in cell.state_dict()})
    x, h = torch.randn(STEPS, BATCH, FEATURES), torch.randn(2, BATCH, H)
    want, h_n = gru(x, h, lengths=LENGTHS)
    got = lstm_triton.Recurrent(cell, reverse=True)(x, h[1], lengths=LENGTHS)
    torch.testing.assert_close(got, (want[..., H:], h_n[1]))


@pytest.mark.parametrize(
    "make, states",
    [
        (nn.LSTMCell, 2),
        (lstm_triton.LSTMCell, 2),
        (nn.GRUCell, 1),
        (lstm_triton.GRUCell, 1),
        (nn.RNNCell, 1),
        (cells.LayerNormLSTM, 2),
        (cells.LayerNormGRU, 1),
        (cells.LiGRU, 1),
    ],
)
def test_stock_and_ready_made_cells_take_one_launch_a_pass(make, states, launches):
    check(layer_of(make(FEATURES, H)), "tf32", *inputs(states))
    assert launches == ["resident_forward", "resident_backward"]


@pytest.mark.parametrize(
    "precision, hidden, heads, path",
    [("tf32", 36, 3, "resident"), ("float32", 36, 3, "streamed"), slow("bfloat16", 272, 2, "resident")],
)
def test_heads_are_narrow_layers(precision, hidden, heads, path, kernels):
    layer, (x, _) = (
        layer_of(cells.SLSTM(FEATURES, hidden, heads), precision, reverse=True),
        inputs(dtype=DTYPES[precision]),
    )
    state = layer(x, layer.cell.initial_state(BATCH))[1]  # any other has no meaning
    check(layer, precision, x, state, lengths=LENGTHS, path=path)
    assert lstm_triton.explain(layer, x, state).plan.grid[1] == heads


@pytest.mark.optional
@pytest.mark.parametrize("sms, clusters", [(6, False), (12, True), (30, False)])
@pytest.mark.parametrize("norm", [nn.Identity(), nn.GroupNorm(3, 408)], ids=["plain", "group norm"])
def test_wide_heads_on_a_small_device(norm, sms, clusters, few_sms):
    def step(m, x, h):
        return m.norm(m.w(x) + torch.einsum("bhu,hvu->bhv", h.view(-1, 3, 136), m.blocks / 4).flatten(1)).tanh()

    few_sms(sms, clusters)
    layer = layer_of(Cell(step, w=nn.Linear(FEATURES, 408), blocks=(3, 136, 136), norm=norm), reverse=True)
    check(layer, "tf32", *inputs(1, 408, 2, 11), lengths=torch.arange(11) % 3)


def test_slstm_is_its_equations_without_the_stabiliser():
    cell, x = cells.SLSTM(FEATURES, 12, heads=3).double(), torch.randn(6, 2, FEATURES).double()
    h = c = n = torch.zeros(2, 3, 4).double()
    for each in x:
        i, f, z, o = (cell.from_input(each).view(2, 3, 16) + (cell.recurrent @ h[..., None])[..., 0]).chunk(4, -1)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
    torch.testing.assert_close(lstm_triton.Recurrent(cell)(x, cell.initial_state(2))[0][-1], h.flatten(1))


@pytest.mark.parametrize(
    "precision, hidden, batch, sms, path",
    [
        ("tf32", 136, 3, None, "resident"),
        ("tf32", 136, 3, 9, "resident"),
        ("float32", 40, 19, 2, "streamed"),
        slow("float16", 100, 14, 4, "resident"),
        slow("tf32", 64, 43, 4, "resident"),
        slow("tf32", 150, 19, 5, "resident"),
        slow("tf32", 520, 19, 17, "resident"),  # with weights in shared memory
        slow("bfloat16", 300, 19, 4, "streamed"),
        slow("tf32", sized(130, 1000), sized(9, 70), None, "resident"),
        slow("tf32", sized(1030, 2100), sized(2, 70), None, "streamed"),
    ],
)
def test_sums_over_units_at_any_width(precision, hidden, batch, sms, path, few_sms):
    if sms:
        few_sms(sms)
    x, state = inputs(2, hidden, 2, batch, DTYPES[precision])
    extras = {"lengths": torch.arange(batch) % 3, "reset": torch.rand(2, batch) < 0.3}
    check(layer_of(cells.LayerNormLSTM(FEATURES, hidden), precision), precision, x, state, path=path, **extras)


def textbook_gru(m, x, h):
    r, z = m.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
    return torch.lerp(m.candidate(torch.cat([r * h, x], -1)).tanh(), h, z)


def two_states(m, x, state):
    h, c = state
    a, b = m.both(torch.cat([h, x, c], 1)).split(H, 1)
    c = c * a.sigmoid() + b
    return torch.cat([F.rms_norm(c, (H,), m.gain), c], 1), (c.tanh(), c)


def interleaved(m, x, h):
    gates = (m.w(x) + m.u(h)).view(-1, H, 2)
    return gates[..., 0].sigmoid() * h + gates[:, :, 1].tanh() * m.scalar


def in_place(m, x, h):
    gates = m.u(h)
    gates += m.w(x)
    z, n = gates[:, :H], gates[:, H:]
    return (h * 1).mul_(z.sigmoid_()).add_(n.tanh(), alpha=0.5)


def mixed_heads(m, x, h):
    per_head = (h.view(-1, 4, 5).transpose(0, 1) @ m.blocks).transpose(0, 1).flatten(1)
    return m.norm(m.w(x) + F.layer_norm(per_head, (H,))).tanh()


def projected(m, x, state):
    h, c = state
    c = c * 0.5 + (m.w(x) + m.u(h)).tanh()
    return m.down(c), c


# By name: the cell, the widths of its states, and its path.
STRUCTURES = {
    "two products in a row": lambda: (
        Cell(textbook_gru, gates=nn.Linear(FEATURES + H, 2 * H), candidate=nn.Linear(FEATURES + H, H)),
        [H],
        "streamed",
    ),
    "no product": lambda: (
        simple(lambda m, x, h: (m.w(x) + m.decay * h).tanh() - h.mean(1, keepdim=True), decay=(H,)),
        [H],
        "streamed",
    ),
    "no input": lambda: (simple(lambda m, x, h: m.u(h).tanh()), [H], "resident"),
    "a cat of states, and an output": lambda: (
        Cell(two_states, both=nn.Linear(FEATURES + 2 * H, 2 * H), gain=(H,)),
        [H, H],
        "streamed",
    ),
    "a layer of another width": lambda: (
        simple(
            lambda m, x, h: m.w(x) + m.up(m.norm(m.down(h))),
            down=nn.Linear(H, 27),
            norm=nn.LayerNorm(27),
            up=nn.Linear(27, H),
        ),
        [H],
        "streamed",
    ),
    "states of two widths": lambda: (
        Cell(projected, w=nn.Linear(FEATURES, H), u=nn.Linear(7, H), down=nn.Linear(H, 7)),
        [7, H],
        "streamed",
    ),
    "a wide output": lambda: (
        simple(lambda m, x, h: (torch.cat([h, m.head(h)], 1), elman(m, x, h)), head=nn.Linear(H, 27)),
        [H],
        "resident",
    ),
    "an activation on a cat": lambda: (
        Cell(
            lambda m, x, h: m.both(torch.cat([x, h], 1).tanh() * m.gain),
            both=nn.Linear(FEATURES + H, H),
            gain=(FEATURES + H,),
        ),
        [H],
        "streamed",
    ),
    "interleaved gates": lambda: (simple(interleaved, gates=2, scalar=()), [H], "resident"),
    "in place": lambda: (simple(in_place, gates=2), [H], "resident"),
    "heads and a whole norm": lambda: (
        simple(mixed_heads, blocks=(4, 5, 5), norm=nn.GroupNorm(2, H)),
        [H],
        "resident",
    ),
    "the weight on the left": lambda: (
        simple(lambda m, x, h: (m.w(x) + (m.matrix @ h.detach().t()).t() + h).tanh(), matrix=(H, H)),
        [H],
        "streamed",
    ),
    "a batch statistic of each step's input": lambda: (
        simple(
            lambda m, x, h: (m.norm(m.w(x)) * x.std() + m.u(h)).tanh(),
            norm=nn.BatchNorm1d(H, track_running_stats=False),
        ),
        [H],
        "resident",
    ),
    "weight norm": lambda: (
        Cell(elman, w=nn.Linear(FEATURES, H), u=nn.utils.parametrizations.weight_norm(nn.Linear(H, H))),
        [H],
        "resident",
    ),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures(name, launches):
    cell, widths, path = STRUCTURES[name]()
    if name.startswith("a batch statistic"):
        cell.w.bias = None  # its gradient would be nothing but rounding
    lengths = torch.tensor([3, 2, 1]) if "output" in name else None
    state = tuple(randn(BATCH, width) for width in widths)
    check(layer_of(cell), "tf32", inputs()[0], state if len(state) > 1 else state[0], lengths=lengths, path=path)
    assert len(launches) == 2


@pytest.mark.parametrize("precision, path", [("tf32", "resident"), ("float32", "streamed")])
def test_constants_have_gradients_and_outlast_a_reset(precision, path, kernels):
    def step(m, x, h, mask, static, scale, unused):
        return m.gate(static).sigmoid() * (m.w(x[0]) + m.u(h * mask)).tanh() * scale + h * x[1][:, None]

    layer, (x, h) = layer_of(simple(step, gate=nn.Linear(3, H)), batch_first=True), inputs()
    x, constants = (x.transpose(0, 1), randn(BATCH, STEPS)), (randn(BATCH, H), randn(BATCH, 3), 0.7, None)
    check(layer, precision, x, h, *constants, lengths=LENGTHS, reset=RESET.t(), path=path)


def test_tokens_and_a_learned_state_at_each_reset(kernels):
    def step(m, x, h):
        return (m.embedding(x[0]) + m.u(torch.where(x[1][:, None], m.start, h))).tanh()

    layer = layer_of(Cell(step, embedding=nn.Embedding(7, H), u=nn.Linear(H, H), start=(H,)))
    check(layer, "tf32", (torch.randint(7, (STEPS, BATCH)).to(DEVICE), RESET.to(DEVICE)), inputs()[1], path="streamed")


@pytest.mark.parametrize("steps, batch", [(1, 1), (3, 1), (1, 5), (3, 0)])
def test_the_least_sizes(steps, batch, kernels):
    check(layer_of(nn.LSTMCell(FEATURES, H)), "tf32", *inputs(2, H, steps, batch))


def test_dropout_has_a_mask_for_each_step_and_the_gradient_of_that_mask(kernels):
    layer = layer_of(Cell(lambda m, x, h: m.dropout(h + x), dropout=nn.Dropout(0.25)))
    x, h = (randn(30, 8, H).abs() + 1).requires_grad_(), randn(8, H).abs()
    torch.manual_seed(1)
    output = layer(x, h)[0]
    masks = (output != 0) / 0.75
    assert abs((output == 0).float().mean() - 0.25) < 0.03 and not torch.equal(masks[0], masks[1])
    with lstm_triton.use_backend("reference"):
        want = layer_of(Cell(lambda m, x, h: (h + x[0]) * x[1]))((x, masks), h)[0]
    torch.testing.assert_close(
        (output, torch.autograd.grad(output.sum(), x)), (want, torch.autograd.grad(want.sum(), x))
    )
    torch.manual_seed(1)
    assert torch.equal(layer(x, h)[0], output) and not torch.equal(layer(x, h)[0], output)


def test_zoneout_keeps_that_share_of_units(kernels):
    layer, (x, h) = layer_of(cells.Zoneout(nn.RNNCell(FEATURES, H), 0.3)), inputs(steps=30, batch=6)
    output = layer(x, h)[0]
    assert abs((output[1:] == output[:-1]).float().mean() - 0.3) < 0.03
    check(layer.eval(), "tf32", x[:4], h, path="resident")


@pytest.mark.parametrize("precision", ["tf32", "float32"])
def test_bits_repeat_and_nan_stays_in_its_sample(precision, kernels):
    layer, (x, h) = layer_of(cells.LayerNormGRU(FEATURES, H)), inputs()
    x[2:, 2] = x[:, 1] = torch.nan  # padding
    clean = check(layer, precision, x, h, lengths=LENGTHS)
    with rnn_tf32(precision == "tf32"):
        assert_identical(evaluate(layer, x, h, lengths=LENGTHS), clean)
        x[1, 0, 0] = torch.nan
        got = evaluate(layer, x, h, lengths=LENGTHS)
    assert got["result[0]"][1:, 0].isnan().all()
    for name in ("result[0]", "gradient of argument[0]"):
        assert torch.equal(got[name][:, 1:], clean[name][:, 1:])


def test_maximum_and_relu_keep_nan(kernels):
    cell = Cell(lambda m, x, s: (torch.maximum(s[0], x), (s[1] + x).relu(), (s[2] + x).clamp(-1, 1)))
    x = randn(2, BATCH, H)
    x[0, 0, 0] = torch.nan
    assert [each.isnan().sum() for each in layer_of(cell)(x, inputs(3)[1])[1]] == [1, 1, 1]


@pytest.mark.parametrize("bias", [-18.0, 18.0])
def test_saturated_gates_keep_their_gradients(bias, kernels):
    """In float32, the loop itself gets zeros here, and 1 - z is lost."""
    layer = layer_of(nn.GRUCell(FEATURES, H))
    with torch.no_grad():
        layer.cell.bias_ih[H:] = torch.tensor([bias, bias / 2]).repeat_interleave(H)
    got, want = evaluate(layer, *(arguments := inputs())), evaluate_in_float64(layer, *arguments)
    for ours, exact in zip(*[each["gradient of cell.bias_ih"].chunk(3) for each in (got, want)], strict=True):
        assert relative_error(ours, exact) < TOLERANCES["tf32"]


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_tiny_and_huge_gradients(scale, kernels):
    check(layer_of(cells.LayerNormLSTM(FEATURES, H)), "tf32", *inputs(2), gradient_scale=scale)


def test_a_state_need_not_be_bounded(kernels):
    x, h = inputs()
    check(layer_of(simple(lambda m, x, h: m.w(x) + m.u(h) * 30)), "tf32", x, h * 1e6, path="resident")


@pytest.mark.parametrize("hidden", [H, 136])
def test_a_variance_far_from_zero_loses_nothing(hidden, kernels):
    layer = layer_of(simple(lambda m, x, s: (m.u(s[0]).tanh(), F.layer_norm(s[1], (hidden,))), hidden))
    x, (h, c) = inputs(2, hidden, steps=1)
    got = layer(x, (h, c + 1000))[1][1]
    assert relative_error(got, F.layer_norm((c + 1000).double(), (hidden,))) < 2e-4


def test_a_forget_gate_close_to_one_in_exact_float32(kernels):
    layer = layer_of(Cell(lambda m, x, h: (m.gate + 10 + h / 8).sigmoid() * h + x, gate=(H,)))
    check(layer, "float32", randn(sized(300, 3000), 2, H) * 1e-4, randn(2, H))


def test_frozen_parameters_and_unused_results(kernels):
    layer, (x, state) = layer_of(nn.LSTMCell(FEATURES, H)), inputs(2)
    layer.cell.weight_hh.requires_grad_(False)
    reference = copy.deepcopy(layer).double()
    layer(x, state)[1][1].sum().backward()
    with lstm_triton.use_backend("reference"):
        reference(x.double(), tuple(each.double() for each in state))[1][1].sum().backward()
    got, want = (
        {name: p.grad for name, p in each.named_parameters() if p.grad is not None} for each in (layer, reference)
    )
    assert_within(got, want, TOLERANCES["tf32"])
    assert got["cell.bias_ih"].data_ptr() != got["cell.bias_hh"].data_ptr()


def test_the_source_can_be_printed(kernels):
    source = lstm_triton.explain(layer_of(simple(elman)), *inputs()).source
    assert "# vector[1]: u.bias" in source
    assert "tanh_1 = math.tanh(saved_0 + (vector[0] + vector[1]))" in source and "math.tanh_slope(" in source


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda layer, x, h: layer(x, None), TypeError, "state must be a tensor or a tuple of tensors, got NoneType"),
        (lambda layer, x, h: layer((x, 1), h), TypeError, r"x must be .* got \(Tensor, int\)"),
        (lambda layer, x, h: layer((x, x[1:]), h), ValueError, "every tensor of x must be"),
        (lambda layer, x, h: layer(x[:0], h), RuntimeError, "larger than 0"),
        (lambda layer, x, h: layer(x, h[:1]), RuntimeError, r"state\[0\] must be .* batch of 3"),
        (lambda layer, x, h: layer(x, h, lengths=LENGTHS + 1), ValueError, "between 0 and"),
        (lambda layer, x, h: layer(x, h, reset=RESET.t()), ValueError, "reset must have shape"),
        (lambda layer, x, h: layer(x[..., :4], h), RuntimeError, "cannot be multiplied|same reduction dim"),
        (lambda layer, x, h: lstm_triton.Recurrent(layer.cell, reverse=True)(x, h, reset=RESET), ValueError, "reverse"),
        (lambda layer, x, h: lstm_triton.Recurrent(elman), TypeError, "must be a torch.nn.Module"),
        (lambda layer, x, h: layer_of(Cell(lambda m, x, h: (h, h, h)))(x, h), (TypeError, RuntimeError), "must return"),
    ],
)
def test_bad_input_is_named(call, error, message, device):
    with pytest.raises(error, match=message):
        call(layer_of(simple(elman)).to(device), *[each.to(device) for each in inputs()])


def test_an_output_that_is_no_tensor_is_listed_by_step():
    x, h = torch.randn(STEPS, BATCH, FEATURES), torch.randn(BATCH, H)
    output, _ = lstm_triton.Recurrent(Cell(lambda m, x, h: ((x.sum().item(), None), h)))(x, h)
    assert output == ([each.sum().item() for each in x], None)


def test_zoneout_names_what_does_not_fit():
    x, h = torch.randn(BATCH, FEATURES), torch.randn(BATCH, H)
    with pytest.raises(ValueError, match="p has 3 rates, and the cell 2 states"):
        cells.Zoneout(nn.LSTMCell(FEATURES, H), (0.1, 0.2, 0.3))(x, (h, h))
    for state in (h, (h, h)):
        with pytest.raises(TypeError, match="returns only its new state"):
            cells.Zoneout(Cell(lambda m, x, state: (h, state)), 0.1)(x, state)


def test_logaddexp_of_two_empty_sums_is_empty(kernels):
    """A recurrence in log space starts from log(0)."""
    x, h = randn(3, BATCH, FEATURES), torch.full((BATCH, FEATURES), -torch.inf, device=DEVICE)
    x[0] = -torch.inf
    output, _ = layer_of(Cell(lambda m, x, h: torch.logaddexp(h, x)))(x, h)
    torch.testing.assert_close(output, x.logcumsumexp(0))


@pytest.mark.parametrize(
    "mask",
    [
        lambda h: torch.empty_like(h).bernoulli_(0.5),
        lambda h: h.new_ones(h.shape).bernoulli_(),
        lambda h: F.dropout(torch.ones_like(h), 0.5) / 2,
        lambda h: F.dropout(torch.ones_like(h), 0.5, inplace=True) / 2,
    ],
)
def test_a_probability_of_one_half_keeps_half(mask, kernels):
    """It is the operator's default, so the dispatcher leaves it out."""
    output, _ = layer_of(Cell(lambda m, x, h: (mask(h), h)))(*inputs(steps=10))
    assert output.unique().tolist() == [0, 1] and 0.4 < output.mean() < 0.6


@pytest.mark.parametrize("operand", [torch.Tensor.detach, slow(lambda h: (h > 0).to(h.dtype))])
def test_a_product_that_backward_leaves_out(operand, kernels):
    """The other is then alone in its step, and a block may store its next operand while others read this one."""
    cell = simple(lambda m, x, h: (m.w(x) + m.u(operand(h)) + m.v(h)).tanh(), v=nn.Linear(H, H))
    check(layer_of(cell), "float32", *inputs(), path="streamed")


def test_a_bound_that_is_nan_gives_nan(kernels):
    def step(m, x, h):
        return torch.cat([h.clamp(min=x), h.clamp(max=x), h.clamp(x, x + 1)], 1), h

    x, h = inputs(hidden=FEATURES, steps=1)
    x[0, 0] = torch.nan
    torch.testing.assert_close(layer_of(Cell(step))(x, h)[0][0], step(None, x[0], h)[0], equal_nan=True)


def test_a_mask_viewed_as_another_type_and_a_number_as_dividend(kernels):
    def step(m, x, h, mask):
        return torch.div(2, h * h + 1) * mask.view(torch.bool) + x

    mask = (randn(BATCH, FEATURES) > 0).to(torch.uint8)
    check(layer_of(Cell(step)), "tf32", *inputs(hidden=FEATURES), mask)


def test_an_input_made_channels_last(kernels):
    def step(m, x, h):
        image = x[:, :4].view(-1, 2, 2, 1)
        copies = image.contiguous(memory_format=torch.channels_last) + image.half().to(
            memory_format=torch.channels_last
        )
        return h / 2 + copies.flatten(1)

    check(layer_of(Cell(step)), "tf32", *inputs(hidden=4))


def test_a_clamp_has_the_gradient_of_this_pytorch_at_its_bounds(kernels):
    def step(m, x, h):
        by_numbers = [h.clamp(-1, 1), h.clamp(min=0), h.clamp(max=0), h.clamp_min(0), h.clamp_max(0)]
        return torch.cat([*by_numbers, h.clamp(x, x + 1), h.clamp(max=x), h.clamp_min(x), h.clamp_max(x)], 1), h

    h = torch.tensor([[-1.0, 0, 1, 2]], device=DEVICE)
    check(layer_of(Cell(step)), "tf32", torch.zeros_like(h)[None], h)
