"""Running the suite under other seeds, and compiling each kernel once for several workers.

``PPL_MLP_TEST_SEED=n`` adds n to the seed of every fit, and of the helpers in `cases`. A saved fit
keeps its own seed, so tests against stored numbers are unaffected. So are subprocesses.
"""

import functools
import gc
import inspect
import os
from contextlib import suppress

import cases
import numpy as np
import pytest
import torch
from cases import quiet_fit, regression_function
from filelock import FileLock, Timeout

from ppl_mlp import HMC, MCLMC, MLP, NUTS, SVI, Network
from ppl_mlp.backends.cuda import placement

SEED_SHIFT = int(os.environ.get("PPL_MLP_TEST_SEED", "0"))


def with_shifted_seed(function):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def shifted(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        bound.arguments["seed"] += SEED_SHIFT
        return function(*bound.args, **bound.kwargs)

    return shifted


if SEED_SHIFT:  # This runs before any test file imports these names.
    placement.generator_on = with_shifted_seed(placement.generator_on)
    for name in ("seeded", "sine", "linear"):
        setattr(cases, name, with_shifted_seed(getattr(cases, name)))

torch.manual_seed(SEED_SHIFT)  # Some modules are built as the tests are collected.


@pytest.fixture(autouse=True)
def seeded_modules():
    """Keep a module's initial weights from depending on which tests a worker ran before."""
    torch.manual_seed(SEED_SHIFT)


BRIEF = {"chains": 2, "warmup": 20, "draws": 4, "warm_start": 2}
SAMPLERS = [HMC(**BRIEF, steps=1), NUTS(**BRIEF, max_depth=1), MCLMC(**BRIEF, steps=1)]
X, Y = cases.linear()


def fused():
    prediction = quiet_fit(MLP((2,)), X, Y, SAMPLERS[0]).predict(np.tile(X, (50, 1)))
    prediction.interval()
    prediction.log_prob(np.tile(Y, 50))


def generated_steps():
    for likelihood in ("laplace", "poisson"):  # These are in single and in double precision.
        quiet_fit(MLP((2,), likelihood=likelihood), X, Y.round() ** 2, SAMPLERS[0])


def tape():
    for method in (*SAMPLERS, SVI(steps=2, warm_start=2, draws=4, kl_weight=1)):
        quiet_fit(regression_function, X, Y, method)


def tape_in_double_precision():
    for method in SAMPLERS[1:]:
        quiet_fit(Network(torch.nn.Linear(3, 1).double()), X, Y, method)


def pytest_collection_finish():
    """Keep the garbage collector from scanning the imported libraries again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels(tmp_path_factory):
    """Each worker takes the jobs that no other has taken, and then waits for the rest."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    shared = tmp_path_factory.getbasetemp().parent
    each = (fused, generated_steps, tape, tape_in_double_precision)
    jobs = {job: shared / job.__name__ for job in each}
    for job, claim in jobs.items():
        lock = FileLock(claim.with_suffix(".lock"))
        with suppress(Timeout), lock.acquire(blocking=False):
            if not claim.exists():
                claim.touch()
                job()
    for claim in jobs.values():
        with FileLock(claim.with_suffix(".lock")):
            pass
