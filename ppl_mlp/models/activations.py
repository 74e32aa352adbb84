"""The hidden layers' activation functions, by name."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Activation(NamedTuple):
    """Pairs an elementwise function with the size of pre-activation at which it saturates.

    Saturated means that the derivative is under a twentieth of its largest value.
    """

    function: Callable[[Tensor], Tensor]
    saturates_beyond: float = math.inf
    is_monotone: bool = False


ACTIVATIONS: dict[str, Activation] = {
    "tanh": Activation(torch.tanh, saturates_beyond=2.2, is_monotone=True),
    "relu": Activation(torch.relu, is_monotone=True),
    "sigmoid": Activation(torch.sigmoid, saturates_beyond=4.4, is_monotone=True),
    "softplus": Activation(torch.nn.functional.softplus, is_monotone=True),
    "gelu": Activation(torch.nn.functional.gelu),
    "silu": Activation(torch.nn.functional.silu),
}
