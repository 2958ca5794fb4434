"""How a stored module or program is run, both to write its expected results and to check them."""

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map


def evaluate(module, inputs, dtype=torch.float32, device="cpu", differentiate=True):
    """Every result, and the gradients of a fixed loss by every input and parameter, under their names."""

    def prepared(tensor):
        if not tensor.is_floating_point():
            return tensor.to(device)
        return tensor.to(device, dtype, copy=True).requires_grad_(differentiate)

    inputs = tree_map(prepared, inputs)
    found = {"result" + "".join(map(str, path)): each for path, each in tree_flatten_with_path(module(*inputs))[0]}
    if differentiate:
        sources = {f"input {k}": each for k, each in enumerate(tree_leaves(inputs)) if each.requires_grad}
        sources |= dict(module.named_parameters())
        # Of a trace, whose entries are named in quotes, only the states carry gradients.
        losses = [
            each.sin().sum() for name, each in found.items() if "'" not in name or name.endswith(("['h']", "['c']"))
        ]
        gradients = torch.autograd.grad(sum(losses), list(sources.values()))
        found |= {f"gradient of {name}": each for name, each in zip(sources, gradients, strict=True)}
    return {name: each.detach().cpu() for name, each in found.items()}
