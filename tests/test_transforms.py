"""Higher derivatives and torch.func, against float64."""

import copy

import pytest
import torch
from support import assert_within, make, sequence, tolerance
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import lstm_triton


def gradient_penalty(module, x):
    """Over two calls, with the state carried between them."""
    x = x.clone().requires_grad_()
    first, carried = module(x[:2])
    y = torch.cat([first, module(x[2:], carried)[0]])
    slopes = torch.autograd.grad(y.square().sum(), [x, module.weight_hh_l0], create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in slopes), [x, *module.parameters()])


def loss(module, parameters, x):
    return func.functional_call(module, parameters, (x,))[0].square().sum()


def per_sample_gradients(module, x):
    gradient = func.grad(lambda parameters, sample: loss(module, parameters, sample))
    return func.vmap(gradient, (None, 1))(dict(module.named_parameters()), x).values()


def ensemble(module, x):
    members = {name: torch.stack([p, p * 0.5]) for name, p in module.named_parameters()}
    return [func.vmap(lambda parameters: loss(module, parameters, x))(members)]


def other_parameters(module, x):
    parameters = {name: (p * 0.5).detach().requires_grad_() for name, p in module.named_parameters()}
    return torch.autograd.grad(loss(module, parameters, x), list(parameters.values()))


def jvp(module, x):
    return func.jvp(lambda x: module(x)[0], (x,), (x.cos(),))


def dual_numbers(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))[0])


def vectorised_jacobian(module, x):
    return [torch.autograd.functional.jacobian(lambda x: module(x)[0][-1, 0], x, vectorize=True)]


def vmap_over_backward(module, x):
    y = module(x := x.clone().requires_grad_())[0]
    return func.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(
        torch.stack([y.cos(), y.sin()]).detach()
    )


def sign_of_the_output(module, x):
    """Its gradient is a tensor of zeros that has no memory."""
    y, state = module(x := x.clone().requires_grad_())
    return torch.autograd.grad(
        y.sgn().sum() + tree_leaves(state)[0].sgn().sum() + tree_leaves(state)[-1].sum(), [x, *module.parameters()]
    )


def hessian_vector_product_of_l1_loss(module, x):
    def loss(x):
        return torch.nn.functional.l1_loss(module(x)[0], x.new_full((), 9.0).expand(4, 3, module.proj_size or 20))

    return torch.autograd.functional.vhp(loss, x, x.cos())


@pytest.mark.parametrize("kind", ["lstm", "gru", "projected"])
@pytest.mark.parametrize(
    "use",
    [
        gradient_penalty,
        per_sample_gradients,
        ensemble,
        other_parameters,
        jvp,
        dual_numbers,
        vectorised_jacobian,
        vmap_over_backward,
        sign_of_the_output,
        hessian_vector_product_of_l1_loss,
    ],
)
def test_against_float64(use, kind, device):
    module = make(kind, 20, device=device)
    x = sequence(module, 4, 3)
    got = dict(enumerate(use(module, x)))
    with lstm_triton.use_backend("reference"):
        want = dict(enumerate(use(copy.deepcopy(module).double(), x.double())))
    assert_within(got, want, tolerance(module, x))


def test_the_reference_has_right_second_derivatives():
    module = make("peephole", 3, device="cpu", features=2, bidirectional=True).double()
    x = sequence(module, 3, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: module(x, lengths=torch.tensor([3, 1]))[0], x)
