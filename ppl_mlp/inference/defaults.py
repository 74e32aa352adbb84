"""What each method's ``"auto"`` options become, and why.

A rule takes a method and the problem's `Traits`, and returns the options to replace. An option
that only trial fits can decide stays ``"auto"``, and the rule lists those `trials`. Numbers without
a source are heuristics that trade accuracy for time.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ppl_mlp.inference.results import can_hold
from ppl_mlp.inference.traits import Traits

if TYPE_CHECKING:
    from ppl_mlp import IVON, MCLMC, SGHMC, SMC, SVI, SWAG, Dropout, Laplace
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
_SHARED_BATCH, _LEAST_REUSE = 64, 2.0
"""A row is dear if it uses the average weight over so many times, so a step takes this few."""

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
    """Draws that are too many to hold are made anew for each prediction, so take few of those."""
    return usual if can_hold(usual, traits.dim) else 100


def _rate_and_batch(traits: Traits, rate: float, batch: int | None) -> tuple[float, int | None]:
    if traits.wide:
        # Adam's own rate, and the batches of Blundell et al. 2015 on MNIST. Under learned scales
        # the coordinates are standard normal, so they are far larger than the weights.
        return 0.01 if traits.learns_prior else 0.001, 128
    return rate, batch or (_LARGE_BATCH if traits.costly else None)


def _takes_minibatches(traits: Traits) -> bool:
    """A model without hidden layers is cheap, and its one mode is wanted exactly."""
    return traits.depth > 0 and traits.rows > _ROWS_FOR_BATCHES and not traits.wide


def _shares_weights(traits: Traits) -> bool:
    """A convolution or a recurrence costs far more for each row than its weights suggest."""
    return traits.reuse > _LEAST_REUSE


def _gradient_steps(
    method: GradientMethod, traits: Traits, steps: int, rate: float, batch: int | None = None
) -> Options:
    """Resolve the length, the rate and the batch size. The arguments suit a small problem."""
    if _takes_minibatches(traits) and (batch or math.inf) > _BATCH:
        # Noisier steps must be more, and more rows can pin down a finer function.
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
    """Choose the structure that every round of the evidence search forms, for so many `outputs`.

    Those are the rows times the heads. Kronecker factors overstate how many weights the data
    determine, which shrinks them too far on a small table and does no harm on a larger one.
    """
    products = outputs * traits.weights * min(outputs, traits.weights)
    can_factor = traits.depth > 0 and (traits.widest_layer or math.inf) <= LARGEST_FULL
    return "kronecker" if can_factor and products > 5e8 else curvature(traits)


def polishing_steps(traits: Traits) -> int:
    """Bound the full-batch L-BFGS steps after Adam, to about a second for each network."""
    return round(min(1000, max(100, 2e10 / (traits.rows * traits.dim))))


def mode_search(method: ModeSearch, traits: Traits, modes: int = 1) -> Options:
    chose = method.optimizer == "auto"
    optimizer = "adam" if method.optimizer == "auto" else method.optimizer
    # The rate is ten times Adam's own, for runs of only 1,000 steps.
    steps, rate, batch = _STEPS[optimizer], 0.01, 32 if optimizer == "sgd" else None
    if optimizer == "adam" and _shares_weights(traits):
        # Dear steps are fewer: ten epochs, within limits. Standard normal coordinates that start
        # at random have far to go, and so take larger ones.
        steps, batch = min(5000, max(400, 10 * traits.rows // _SHARED_BATCH)), _SHARED_BATCH
        rate = 0.03 if traits.learns_prior and not traits.is_pretrained else rate
    found = _gradient_steps(method, traits, steps, rate, batch)
    if optimizer not in ("adam", "sgd"):  # These read all the rows at each step.
        found = {"batch_size": None, "steps": None} if method.epochs else {"batch_size": None}
        found |= {} if method.epochs else _fill(method, steps=_STEPS[optimizer])
    if optimizer != "adam":  # Plain gradient steps find their own rate, and the rest have none.
        found["learning_rate"] = None if method.learning_rate == "auto" else method.learning_rate
    starts = rounds = 1
    if traits.learns_prior or traits.learns_noise:
        # One start overfits the default model, and noisy tables need a nearly linear one. On many
        # rows, further starts predict no better.
        starts = 1 if traits.costly or traits.resumed or traits.rows >= 20_000 else 3
        rounds = 4 if traits.costly and not _takes_minibatches(traits) else 12
        starts = 1 if traits.is_pretrained or _shares_weights(traits) else starts
        rounds = 3 if _shares_weights(traits) else rounds
    elif chose and modes == 1 and not (traits.is_network or traits.resumed or traits.costly):
        starts = 2  # A function's best mode may be far from the centre of its prior.
    # SGD's rate has halved after a tenth of its steps.
    tau = method.replaced(found).budget(traits.rows).steps / 10 if optimizer == "sgd" else None
    # Only L-BFGS leaves weights at exactly 0, so a lasso needs it whatever it costs.
    polish = chose and (traits.has_lasso or not (traits.costly or _shares_weights(traits)))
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
    # The spread comes from the noise of minibatches, so they must be well short of the table.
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
    # Small steps resolve a narrow posterior. Where they are dear, hidden layers take fewer and
    # larger ones, which cover the same distance.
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
    # A mask makes a step noisy, as a minibatch does, and either doubles Adam's steps.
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
        # A run's cost then grows as the root of the rows times parameters. Shorter runs go first.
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
    if traits.wide or not prefers_minibatches(traits):
        return found | _fill(method, steps=100, batch_size=256, friction=0.05, lookahead=0.0)
    # The noise of an epoch's batches cancels, if the epoch is short beside the momentum's memory.
    found |= _fill(method, batch_size=max(256, traits.rows // 48))
    size = max(256, traits.rows // 48) if method.batch_size == "auto" else method.batch_size
    # The default sampler's 94 cycles read the table so many times. Without hidden layers, a step
    # is cheap, and the chains are expected to mix.
    epochs = max(100, 50 + 2.6e6 / traits.rows) if traits.depth else 400
    steps = round(epochs / 94 * traits.rows / (size or 256))
    friction, lookahead = 0.002 if traits.depth else 0.005, 2.0 * (method.friction == "auto")
    return found | _fill(method, steps=steps, friction=friction, lookahead=lookahead)


def smc(method: SMC, traits: Traits) -> Options:
    # In a few dimensions particles are cheap. In more, the time is better spent on moving them.
    particles, steps = (512, 8) if traits.dim <= 20 else (128, 48)
    return _fill(method, particles=particles, steps=steps)
