"""A copy of a user's module whose gradient is that of the function that it computes."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn


class _Padding(NamedTuple):
    """A forward hook that gives an embedding's padding token its fixed row."""

    token: int
    row: Tensor

    def __call__(self, module: Any, inputs: Any, output: Any) -> Tensor:
        return output.where(inputs[0][..., None] != self.token, self.row.to(output))


def with_padding(module: nn.Module, draws: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put the fixed rows of an `owned_copy`'s embeddings into the `draws` of their weights.

    A weight that another layer shares is left as it is, since that layer reads the row.
    """
    found = dict(draws)
    uses = Counter(id(v) for _, v in module.named_parameters(remove_duplicate=False))
    for prefix, each in module.named_modules():
        name, padding = f"{prefix}.weight".lstrip("."), vars(each).get("_padding")
        if padding and name in found and uses[id(each.weight)] == 1:
            found[name] = found[name].clone()
            found[name][:, padding.token] = padding.row
    return found


def owned_copy(module: nn.Module) -> nn.Module:
    # Pruning and weight normalisation leave a computed weight, which `deepcopy` refuses.
    held = (value for each in module.modules() for value in vars(each).values())
    computed = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    found = copy.deepcopy(module, computed)
    for each in found.modules():
        # Torch only zeroes that row's gradient, but a sampler would move it all the same.
        if isinstance(each, nn.Embedding) and (token := each.padding_idx) is not None:
            hook: Any = _Padding(token, each.weight[token].detach().clone())
            each.register_forward_hook(hook)
            vars(each).update(padding_idx=None, _padding=hook)
    return found
