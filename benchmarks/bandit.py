"""The mushroom bandit of Blundell et al. 2015: Thompson sampling against epsilon-greedy. Resumable.

Eating an edible mushroom pays 5, a poisonous one 5 or -35 at even odds, and passing pays 0.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from harness import ROOT, data_file, mean_and_error, publish, stored

from ppl_mlp import MAP, MLP, SVI, fit
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

STEPS, TUNING_STEPS, SEEDS, TUNING_SEED = 5000, 3000, (1, 2, 3), 0
FIRST_AT_RANDOM, REFIT_EVERY, BUFFER = 20, 20, 4096
TRAINING = {"steps": 64, "batch_size": 64, "learning_rate": 0.003}
# Three settings of the prior's sd and the KL weight for each agent. MAP has no KL.
FOR_THOMPSON, FOR_GREEDY = [(0.3, 1), (0.3, 0.1), (1.0, 0.1)], [(0.3, 1), (1.0, 1), (3.0, 1)]
AGENTS = {"Thompson": None, "greedy": 0.0, "1% at random": 0.01, "5% at random": 0.05}
REWARD_UNIT = 10

TABLE = pd.read_csv(data_file("tables/mushrooms.csv"))
EDIBLE = TABLE.pop("class").eq("e").to_numpy()
FEATURES = pd.get_dummies(TABLE).to_numpy(np.float32)
ACTIONS = np.eye(2, dtype=np.float32)
"""Pass, and eat."""


def play(epsilon: float | None, setting: tuple, seed: int, steps: int) -> np.ndarray:
    """The expected regret so far, after each step. One `seed` deals every agent the same hand."""
    rng = np.random.default_rng(seed)
    dealt, luck, chance = rng.integers(len(FEATURES), size=steps), *rng.random((2, steps))
    actions = rng.integers(2, size=steps)
    prior = Normal(setting[0], fan_in=False)
    model = MLP((100, 100), activation="relu", prior=prior, likelihood=Gaussian(noise=0.5))
    thompson = SVI(**TRAINING, kl_weight=setting[1], warm_start=0, draws=REFIT_EVERY)
    method = thompson if epsilon is None else MAP(**TRAINING, optimizer="adam")
    posterior, rows, rewards = None, [], []
    for step, mushroom in enumerate(dealt):
        choices = np.hstack([np.tile(FEATURES[mushroom], (2, 1)), ACTIONS])
        if step >= FIRST_AT_RANDOM and step % REFIT_EVERY == 0:
            seen = np.array(rows[-BUFFER:]), np.array(rewards[-BUFFER:]) / REWARD_UNIT
            options = {"standardize": False, "progress": False, "seed": seed * steps + step}
            posterior = fit(model, *seen, method=method, start=posterior, **options)
        if posterior is not None and chance[step] >= (epsilon or 0):
            actions[step] = posterior.thompson(choices, seed=step)
        rows.append(choices[actions[step]])
        rewards.append(actions[step] * (5.0 if EDIBLE[mushroom] or luck[step] < 0.5 else -35.0))
    return np.where(EDIBLE[dealt], 5 * (1 - actions), 15 * actions).cumsum()


def regrets(name: str, setting: tuple, seed: int, steps: int) -> list[int]:
    return stored(f"bandit/{name}-{setting}-{seed}", play, AGENTS[name], setting, seed, steps)


if __name__ == "__main__":
    rows, axes = {}, plt.figure(figsize=(6, 3.6), layout="constrained").add_subplot()
    for name, colour in zip(AGENTS, ["#0072B2", "#D55E00", "#009E73", "#CC79A7"], strict=True):
        settings = FOR_THOMPSON if AGENTS[name] is None else FOR_GREEDY
        setting = min(settings, key=lambda s: regrets(name, s, TUNING_SEED, TUNING_STEPS)[-1])
        curves = np.array([regrets(name, setting, seed, STEPS) for seed in SEEDS])
        axes.plot(curves.T, color=colour, alpha=0.3, linewidth=0.7)
        axes.plot(curves.mean(0), color=colour, label=name)
        rows[name] = {
            "Prior sd": setting[0],
            "KL weight": setting[1] if AGENTS[name] is None else "-",
            "Regret": mean_and_error(curves[:, -1], 0),
            "In the last 1,000 steps": mean_and_error(curves[:, -1] - curves[:, -1001], 0),
        }
    axes.set(xlabel="step", ylabel="cumulative regret")
    axes.legend(frameon=False)
    plt.savefig(ROOT / "docs" / "bandit.png", dpi=110)
    publish("bandit", pd.DataFrame(rows).T)
