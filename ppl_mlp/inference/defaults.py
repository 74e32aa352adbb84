"""What each method's ``"auto"`` options become, and why.

A rule takes a method and the problem's `Traits`, and returns the options to replace. An option
that only trial fits can decide stays ``"auto"``, and the rule lists those `trials`. Numbers without
a source are heuristics that trade accuracy for time.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ppl_mlp._internal.settings import known
from ppl_mlp.inference.results import can_hold
from ppl_mlp.inference.traits import Traits

if TYPE_CHECKING:
    from ppl_mlp import IVON, MCLMC, SGHMC, SMC, SVI, SWAG, Dropout, Ensemble, Laplace
    from ppl_mlp.inference.curvature.gauss_newton import Structure
    from ppl_mlp.inference.map import ModeSearch, PointEstimate
    from ppl_mlp.inference.mcmc.hamiltonian import Hamiltonian
    from ppl_mlp.inference.optim.batches import GradientMethod
    from ppl_mlp.inference.variational.mean_field import MeanFieldMethod

Options = dict[str, object]

LARGEST_FULL = 5000
"""The side of the largest matrix to factorise: it takes 200 MB, and time cubic in its side."""
_LARGE_BATCH = 4096
_BATCH, _ROWS_FOR_BATCHES = 512, 2048
"""Hidden layers are trained on minibatches of this size, on tables of more rows than this."""
_MOST_REUSE, _SHARED_BATCH = 2.0, 64
"""A module that applies its average weight more than twice to each row, as a convolution does, is
expensive to run. It is trained on minibatches of 64.
"""
_SGHMC_CYCLES = 168
"""The default SGHMC on a large table takes 40 cycles to warm up, and keeps 128."""

# The cheaper an optimiser's step, the more of them it takes.
_STEPS = {
    "adam": 1000,
    "sgd": 5000,
    "gradient_descent": 3000,
    "cg": 500,
    "lbfgs": 500,
    "newton": 50,
}


def _fill(method: object, **values: object) -> Options:
    """Keep the `values` of the options that the user left ``"auto"``."""
    return {name: value for name, value in values.items() if getattr(method, name) == "auto"}


def _draws(traits: Traits, usual: int = 1000) -> int:
    """Take fewer draws if they would not fit in memory, since each prediction then remakes them."""
    return usual if can_hold(usual, traits.dim) else 100


def _batch_size(traits: Traits, size: int | None) -> int | None:
    """Return `size`, or None for all the rows if a minibatch would change the model.

    Every ``"auto"`` batch size goes through here.
    """
    return None if traits.needs_all_rows else size


def _rate_and_batch(traits: Traits, rate: float, batch: int | None) -> tuple[float, int | None]:
    """Adapt a small problem's learning rate and batch size to a wide or costly one."""
    if traits.wide:
        # Adam's own rate, and the batches of Blundell et al. 2015 on MNIST. Under learned scales
        # the coordinates are standard normal, so they are far larger than the weights.
        rate, batch = 0.01 if traits.learns_prior else 0.001, 128
    return rate, _batch_size(traits, batch or (_LARGE_BATCH if traits.costly else None))


def _takes_minibatches(traits: Traits) -> bool:
    """Only hidden layers do. A model without them is cheap, and its one mode is wanted exactly."""
    return traits.depth > 0 and traits.rows > _ROWS_FOR_BATCHES and not traits.wide


def _shares_weights(traits: Traits) -> bool:
    """A convolution or a recurrence costs far more for each row than its weights suggest."""
    return traits.reuse > _MOST_REUSE


def _gradient_steps(
    method: GradientMethod, traits: Traits, steps: int, rate: float, batch: int | None = None
) -> Options:
    """Resolve the length, the rate and the batch size. The arguments suit a small problem."""
    if _takes_minibatches(traits) and (batch or math.inf) > _BATCH:
        # Minibatch gradients are noisy, so take more steps. More rows also determine a finer
        # function, which takes longer to reach.
        growth = min(math.sqrt(traits.rows / _ROWS_FOR_BATCHES), 16)
        steps = round(2 * steps * growth) if method.batch_size == "auto" else steps
        batch = _BATCH
    rate, batch = _rate_and_batch(traits, rate, batch)
    found = _fill(method, batch_size=batch if batch and batch < traits.rows else None)
    if method.learning_rate in ("auto", None):
        found["learning_rate"] = rate
    if method.epochs is not None:
        return found | {"steps": None}
    if isinstance(method.steps, int):
        return found
    if not traits.wide:
        return found | {"steps": steps}
    # A wide network takes 20 epochs, but at least 2,000 steps.
    size = batch if method.batch_size == "auto" else method.batch_size
    is_long = 20 * (traits.rows // (size or traits.rows)) > 2000
    return found | ({"steps": None, "epochs": 20} if is_long else {"steps": 2000})


def warm_start(traits: Traits) -> tuple[float, int | None]:
    """Return Adam's rate and batch size. A start must be in the right basin, not at its mode."""
    return _rate_and_batch(traits, 0.02, _LARGE_BATCH if _takes_minibatches(traits) else None)


def fits_scales_on_all_rows(traits: Traits) -> bool:
    """Say whether the short searches for a few scales may read every row at each step."""
    return not traits.costly


def curvature(traits: Traits) -> Structure:
    """Take the richest structure whose matrices can be factorised."""
    if traits.weights <= LARGEST_FULL:
        return "full"
    return "kronecker" if (traits.widest_layer or math.inf) <= LARGEST_FULL else "diagonal"


def evidence_curvature(traits: Traits, outputs: int) -> Structure:
    """Choose the curvature for the rounds of the evidence search. `outputs` is rows times heads.

    Kronecker factors overstate how many weights the data determine. On a small table that shrinks
    the weights too far; on a larger one it does no harm.
    """
    products = outputs * traits.weights * min(outputs, traits.weights)
    can_factor = traits.depth > 0 and (traits.widest_layer or math.inf) <= LARGEST_FULL
    return "kronecker" if can_factor and products > 5e8 else curvature(traits)


def polishing_steps(traits: Traits) -> int:
    """Bound the full-batch L-BFGS steps after Adam, to about a second for each network."""
    return round(min(1000, max(100, 2e10 / (traits.rows * traits.dim))))


def _evidence_search(traits: Traits) -> tuple[int, int]:
    """Return the number of starts, and the most rounds from each."""
    if _shares_weights(traits):
        return 1, 3
    # With one start the default model overfits, since a noisy table needs a nearly linear start.
    # On many rows, further starts predict no better.
    is_one_enough = traits.resumed or traits.is_pretrained or traits.rows >= 20_000
    rounds = 4 if traits.costly and not _takes_minibatches(traits) else 12
    return 1 if traits.costly or is_one_enough else 3, rounds


def mode_search(method: ModeSearch, traits: Traits, modes: int = 1) -> Options:
    is_auto = method.optimizer == "auto"
    optimizer = "adam" if method.optimizer == "auto" else method.optimizer
    # The rate is ten times Adam's own, for runs of only 1,000 steps.
    steps, rate, batch = _STEPS[optimizer], 0.01, 32 if optimizer == "sgd" else None
    if optimizer == "adam" and _shares_weights(traits):
        # Steps are expensive, so take only ten epochs, within limits. Under learned scales the
        # coordinates are standard normal, and need a higher rate to leave a random start.
        steps, batch = min(5000, max(400, 10 * traits.rows // _SHARED_BATCH)), _SHARED_BATCH
        rate = 0.03 if traits.learns_prior and not traits.is_pretrained else rate
    found = _gradient_steps(method, traits, steps, rate, batch)
    if optimizer not in ("adam", "sgd"):  # These read all the rows at each step.
        found = {"steps": None} if method.epochs else _fill(method, steps=steps)
        found["batch_size"] = None
    if optimizer != "adam":  # Plain gradient steps find their own rate, and the rest have none.
        found["learning_rate"] = None if method.learning_rate == "auto" else method.learning_rate
    starts = rounds = 1
    if traits.learns_prior or traits.learns_noise:
        starts, rounds = _evidence_search(traits)
    elif is_auto and modes == 1 and not (traits.is_network or traits.resumed or traits.costly):
        starts = 2  # A function's best mode may be far from the centre of its prior.
    # SGD's rate has halved after a tenth of its steps.
    tau = method.replaced(found).budget(traits.rows).steps / 10 if optimizer == "sgd" else None
    # Only L-BFGS leaves weights at exactly 0, so a lasso needs it whatever it costs.
    polish = is_auto and (traits.has_lasso or not (traits.costly or _shares_weights(traits)))
    rest = _fill(method, optimizer=optimizer, tau=tau, polish=polish, starts=starts, rounds=rounds)
    return found | rest


def point_estimate(method: PointEstimate, traits: Traits, modes: int) -> Options:
    found = mode_search(method, traits, modes)
    if not method.early_stopping:
        return found
    # Validation rows replace the evidence, and the mode is not wanted.
    found |= _fill(method, polish=False, starts=1, rounds=1)
    if method.optimizer == "auto" and traits.has_lasso:
        found |= {"optimizer": "lbfgs", "learning_rate": None, "batch_size": None}
    return found


def ensemble(method: Ensemble, traits: Traits) -> Options:
    # An sd of 32 members has a standard error of an eighth, and one of 10 of a quarter.
    is_cheap = not (traits.costly or _takes_minibatches(traits) or _shares_weights(traits))
    is_randomized = method.randomized and not method.early_stopping
    # L-BFGS settles the best-determined directions first, and more rows determine more of them.
    steps = min(max(60, traits.rows // 4), polishing_steps(traits)) if traits.depth else 1000
    own = _fill(method, members=32 if is_randomized and is_cheap else 10, member_steps=steps)
    if is_randomized and traits.depth and traits.learns_prior and traits.rows < 500:
        # Here further rounds would take longer than all the members, and barely change them.
        own |= _fill(method, rounds=min(4, _evidence_search(traits)[1]))
    modes = 1 if is_randomized else known(method.replaced(own).members)
    return point_estimate(method, traits, modes) | own


def laplace(method: Laplace, traits: Traits) -> Options:
    own = _fill(method, curvature=curvature(traits), draws=_draws(traits, 2000))
    if method.steps == 0:  # The weights stay, so a round costs only its curvature.
        own |= _fill(method, polish=False, rounds=12)
    elif traits.is_pretrained and not traits.depth and traits.weights > 1000 and not traits.costly:
        # A large last layer has one mode, which L-BFGS finds in a tenth of Adam's steps. Most of
        # the time would then go into predicting from the draws.
        own |= _fill(method, draws=min(400, _draws(traits)))
        options = method.optimizer, method.learning_rate, method.batch_size, method.steps
        if set(options) == {"auto"} and method.epochs is None:
            own |= {"optimizer": "lbfgs", "steps": 100}
            own |= _fill(method, rounds=12 if traits.learns_noise else 6)
    return mode_search(method.replaced(own), traits) | own


def swag(method: SWAG, traits: Traits) -> Options:
    # SWAG's spread comes from minibatch noise, so a batch must be much smaller than the table.
    size = max(1, min(traits.rows // 10, 128 if traits.wide else 32))
    trials = 6 if method.sgd_rate == "auto" else 0
    own = _fill(method, sgd_batch_size=size, trials=trials, draws=_draws(traits))
    return mode_search(method, traits) | own


def _mean_field(method: MeanFieldMethod, traits: Traits) -> Options:
    # With under 4 rows a parameter, the ELBO's best mean-field fit may be a constant, which
    # tempering cures. Fewer than 20 rows leave too few to validate on.
    may_underfit = traits.depth > 0 and 20 <= traits.rows < 4 * traits.dim and not traits.resumed
    grid = (0.1,) if traits.costly else (0.3, 0.3, 0.1)
    trials = grid if may_underfit and method.kl_weight == "auto" else ()
    found = _fill(method, trials=trials, draws=_draws(traits), reuse_noise=traits.wide)
    if not found.get("trials", method.trials):
        found |= _fill(method, kl_weight=traits.resumed_kl_weight or 1.0)
    return found


def svi(method: SVI, traits: Traits) -> Options:
    # A narrow posterior needs a low rate, and so many steps. Where steps are expensive, hidden
    # layers take fewer at a higher rate, so that steps times rate stays the same.
    affordable = round(6e8 / (traits.rows * traits.dim), -3) if traits.depth else math.inf
    steps = int(min(20_000, max(6000, affordable)))
    found = _gradient_steps(method, traits, steps, 60 / steps, _LARGE_BATCH)
    return found | _mean_field(method, traits)


def ivon(method: IVON, traits: Traits) -> Options:
    found = _gradient_steps(method, traits, 6000, 0.05, _LARGE_BATCH) | _mean_field(method, traits)
    # The rate is a share of a Newton step, which means the same at any width.
    return found | _fill(method, learning_rate=0.05, hessian_decay=None)


def dropout(method: Dropout, traits: Traits) -> Options:
    grid = (0.05, 0.2, 0.5) if traits.wide else (0.002, 0.01, 0.05, 0.15, 0.4)
    trials = grid if method.trials == "auto" else method.trials
    if method.rate != "auto" and (method.trials == "auto" or method.rate not in trials):
        # One trial is still needed, to set the noise on validation rows.
        trials = (method.rate,) if traits.learns_noise else ()
    # Masks make the gradient noisy, so take twice the steps, unless minibatches double them.
    is_doubled = _takes_minibatches(traits) and method.batch_size == "auto"
    steps = _STEPS["adam"] * (1 if is_doubled else 2)
    found = _gradient_steps(method, traits, steps, 0.01) | {"trials": trials}
    return found | _fill(
        method,
        starts=1 if traits.costly or traits.resumed or not trials else 2,
        # At 1, the weight decay is too strong for a wide network.
        prior_scale=math.e if traits.wide else 1.0,
        # With under 3 units dropped on average, over 5% of the draws are one and the same network.
        gaussian_below=3 / max(1, traits.hidden_units) if method.rate == "auto" else 0.0,
        draws=_draws(traits),
    )


def hamiltonian(method: Hamiltonian, traits: Traits) -> Options:
    # Both are above Pyro's 0.8, to cut divergences. NUTS's trees are mostly full on a network, so
    # there the smaller steps cost no time.
    return _fill(method, target_accept=0.95 if traits.depth else 0.9)


def mclmc(method: MCLMC, traits: Traits) -> Options:
    lengths = [20 if method.steps == "auto" else method.steps]
    if method.steps == "auto" and traits.is_network:
        # With these steps, a run's cost grows only as the root of rows times parameters. Two
        # shorter runs are tried first.
        most = min(120, max(24, 80 * math.sqrt(1e6 / (traits.rows * traits.dim))))
        lengths = [steps for steps in (round(most / 9), round(most / 3), round(most)) if steps >= 8]
    # With more weights than rows, the energy error falls on the few directions that rows constrain.
    share = max(min(1.0, traits.rows / traits.dim), 1 / 30) if traits.depth else 1.0
    variance = 1e-4 * share**1.5
    steps = lengths[-1]
    trials = tuple(n for n in (lengths if method.trials == "auto" else method.trials) if n < steps)
    return _fill(method, steps=steps, energy_variance=variance) | {"trials": trials}


def prefers_minibatches(traits: Traits) -> bool:
    """Say whether SGHMC is the better sampler.

    Without hidden layers, all the rows are cheap to read, and exact estimates matter more.
    """
    return traits.rows >= (4000 if traits.depth else 100_000) and not traits.needs_all_rows


def sghmc(method: SGHMC, traits: Traits) -> Options:
    # Fresh random numbers for a wide network cost more than its gradient.
    found = _fill(method, reuse_noise=traits.wide)
    found |= _fill(method, most_steps=100 if method.steps == "auto" else method.steps)
    if traits.wide or not prefers_minibatches(traits):
        size = _batch_size(traits, 256)
        found |= _fill(method, step_size=1.0, adapt_friction=False)
        return found | _fill(method, steps=100, batch_size=size, friction=0.05, lookahead=0.0)
    # Full steps widen the stiffest direction by up to a fifth, which shows where chains mix.
    found |= _fill(method, step_size=1.0 if traits.depth else 0.5)
    # The noise of an epoch's batches cancels, if the epoch is short beside the momentum's memory.
    size = max(256, traits.rows // 48) if method.batch_size == "auto" else method.batch_size
    # A whole run of the default sampler takes this many epochs. A model without hidden layers
    # gets more, since its steps are cheap and its chains are expected to mix.
    epochs = max(200, 100 + 5.2e6 / traits.rows) if traits.depth else 800
    steps = round(epochs / _SGHMC_CYCLES * traits.rows / (size or 256))
    friction, lookahead = 0.002 if traits.depth else 0.005, 2.0 * (method.friction == "auto")
    if method.steps == "auto":  # The longest tables cannot afford longer cycles.
        growth = min(4, max(1, 100_000 / traits.rows)) if traits.depth else 1
        found |= _fill(method, most_steps=round(steps * growth))
    found |= _fill(method, adapt_friction=traits.depth > 0 and method.friction == "auto")
    return found | _fill(
        method, steps=steps, batch_size=size, friction=friction, lookahead=lookahead
    )


def smc(method: SMC, traits: Traits) -> Options:
    # In a few dimensions particles are cheap. In more, the time is better spent on moving them.
    particles, steps = (512, 8) if traits.dim <= 20 else (128, 48)
    return _fill(method, particles=particles, steps=steps)
