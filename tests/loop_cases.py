"""What the tests of the inner loops share."""

import pytest
import torch
from cases import SILENT, seeded, sine, target_of

from ppl_mlp import MLP
from ppl_mlp.backends.selection import select_backend

CHAINS = 6


@pytest.fixture(scope="module")
def target():
    return target_of(MLP((5,)), *sine(40))


@pytest.fixture(scope="module")
def fused(target):
    return select_backend(target, required=True, progress=SILENT)


@pytest.fixture
def state(target):
    return target.state(target.initial(CHAINS, seeded()))


@pytest.fixture
def momentum(state):
    return torch.randn(state.position.shape, generator=seeded(1))


def assert_twins_agree(loop, target, fused, *arguments):
    assert loop.__name__ in fused.loops
    assert not target.loops
    found = loop(fused, *arguments)
    torch.testing.assert_close(
        found, loop(target, *arguments), rtol=2e-3, atol=2e-3, equal_nan=True
    )
    return found
