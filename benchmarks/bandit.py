"""Thompson sampling against epsilon-greedy, on two contextual bandits. Resumable.

Usage: bandit.py [mushroom_regret] [wheel_regret]
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import bandits
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from harness import PAGES, main, mean_and_error, publish, stored

from ppl_mlp import MAP, MLP, SGHMC, SVI, DataWarning, Laplace, Method, fit
from ppl_mlp.adapters.table import TableAdapter
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

# The rare large rewards are real.
warnings.simplefilter("ignore", DataWarning)

SEEDS, TUNING_SEED, TUNING_STEPS = (1, 2, 3), 0, 1500
FIRST_AT_RANDOM, REFIT_EVERY, BUFFER, REWARD_UNIT = 20, 20, 4096, 10
TRAINING = {"steps": 64, "batch_size": 64, "learning_rate": 0.003}


class Agent(NamedTuple):
    method: Method
    epsilon: float = 0.0
    averaged: int = 1
    """It acts on the mean of this many draws."""


class Setting(NamedTuple):
    prior_sd: float
    noise: float
    """The sd that the likelihood assumes, in the rewards' own units."""


POINT = MAP(**TRAINING, optimizer="adam")
AGENTS = {
    "Bayes by backprop": Agent(SVI(**TRAINING, kl_weight=1, warm_start=0, draws=20), averaged=2),
    "Laplace": Agent(Laplace(**TRAINING, optimizer="adam", curvature="last_layer", draws=20)),
    "SGHMC": Agent(SGHMC(chains=1, warmup=1, draws=4, steps=16, batch_size=64, warm_start=0)),
    "greedy": Agent(POINT),
    "5% at random": Agent(POINT, 0.05),
}
SETTINGS = {
    bandits.mushrooms: [Setting(0.1, 1), Setting(0.3, 1), Setting(0.3, 5)],
    bandits.wheel: [Setting(0.3, 1), Setting(0.3, 5), Setting(1.0, 5)],
}


# No agent reads its fits' diagnoses, which would take most of the time.
@mock.patch.object(TableAdapter, "diagnose", lambda *_: mock.Mock(findings=(), time=None))
def play(game: bandits.Game, agent: Agent, setting: Setting, seed: int) -> np.ndarray:
    """Return the expected regret so far after each step: as played, and by the posterior mean."""
    steps, arms = game.expected.shape
    rng = np.random.default_rng([seed, 1])
    actions, chance = rng.integers(arms, size=steps), rng.random(steps)
    exploited = actions.copy()
    # Every action's inputs at every step: the context, and which action it is.
    inputs = np.dstack(
        [game.contexts[:, None].repeat(arms, 1), np.tile(np.eye(arms), (steps, 1, 1))]
    )
    model = MLP(
        (100, 100),
        activation="relu",
        prior=Normal(setting.prior_sd, fan_in=False),
        likelihood=Gaussian(noise=setting.noise / REWARD_UNIT),
    )
    posterior, options = None, {"method": agent.method, "standardize": False, "progress": False}
    for step in range(FIRST_AT_RANDOM, steps, REFIT_EVERY):
        past, ahead = np.arange(step)[-BUFFER:], np.arange(step, min(step + REFIT_EVERY, steps))
        seen = inputs[past, actions[past]], game.rewards[past, actions[past]] / REWARD_UNIT
        posterior = fit(model, *seen, start=posterior, seed=seed * steps + step, **options)
        draws = posterior.predict(np.vstack(inputs[ahead])).function_draws
        drawn = rng.integers(len(draws), size=(agent.averaged, len(ahead)))
        values = draws.reshape(-1, len(ahead), arms)[drawn, ahead - step].mean(0)
        actions[ahead] = np.where(chance[ahead] < agent.epsilon, actions[ahead], values.argmax(1))
        exploited[ahead] = draws.mean(0).reshape(-1, arms).argmax(1)
    earned = game.expected[np.arange(steps), np.stack([actions, exploited])]
    return (game.expected.max(1) - earned).cumsum(1)


def regrets(deal: Callable, name: str, setting: Setting, seed: int, steps: int) -> np.ndarray:
    key = f"bandit/{deal.__name__}/{name}-{tuple(setting)}-{seed}-{steps}"
    game = deal(np.random.default_rng(seed), steps)
    return np.array(stored(key, play, game, AGENTS[name], setting, seed))


def tuned(deal: Callable, name: str) -> Setting:
    return min(
        SETTINGS[deal], key=lambda s: regrets(deal, name, s, TUNING_SEED, TUNING_STEPS)[0, -1]
    )


def contest(deal: Callable, steps: int) -> None:
    rows, axes = {}, plt.figure(figsize=(6, 3.6), layout="constrained").add_subplot()
    for name in AGENTS:
        setting = tuned(deal, name)
        curves, exploited = np.stack([regrets(deal, name, setting, s, steps) for s in SEEDS], 1)
        (line,) = axes.plot(curves.mean(0), label=name)
        axes.plot(curves.T, color=line.get_color(), alpha=0.25, linewidth=0.6)
        rows[name] = {
            "Prior sd": f"{setting.prior_sd:g}",
            "Assumed noise": f"{setting.noise:g}",
            "Regret": mean_and_error(curves[:, -1], 0),
            "In the last 1,000 steps": mean_and_error(curves[:, -1] - curves[:, -1001], 0),
            "The same, by its mean": mean_and_error(exploited[:, -1] - exploited[:, -1001], 0),
        }
    axes.set(xlabel="step", ylabel="cumulative regret")
    axes.legend(frameon=False)
    plt.savefig(PAGES / f"{deal.__name__}.png", dpi=110)
    publish(deal.__name__, pd.DataFrame(rows).T)


def mushroom_regret() -> None:
    contest(bandits.mushrooms, 5000)


def wheel_regret() -> None:
    contest(bandits.wheel, 2000)


if __name__ == "__main__":
    main(mushroom_regret, wheel_regret)
