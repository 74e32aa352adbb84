"""sklearn-contrib-bde, with the settings of its README."""

import os
import time

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import numpy as np
from bde import BdeRegressor
from bde.loss import GaussianNLL
from scipy import special, stats
from serving import serve


def score(X_train: list, y_train: list, X_test: list, y_test: list) -> dict[str, float]:
    X, y = np.array(X_train), np.array(y_train)
    regressor = BdeRegressor(
        hidden_layers=[16, 16],
        n_members=8,
        seed=0,
        loss=GaussianNLL(),
        epochs=200,
        validation_split=0.15,
        lr=1e-3,
        weight_decay=1e-4,
        warmup_steps=5000,
        n_samples=2000,
        n_thinning=2,
        patience=10,
    )
    started = time.perf_counter()
    regressor.fit(x=(X - X.mean(0)) / X.std(0), y=((y - y.mean()) / y.std())[:, None])
    raw = np.array(regressor.predict((X_test - X.mean(0)) / X.std(0), raw=True), float)
    seconds = time.perf_counter() - started
    mean, spread = raw.reshape(-1, len(y_test), 2).transpose(2, 0, 1)
    draws = stats.norm(y.mean() + y.std() * mean, y.std() * (np.logaddexp(0, spread) + 1e-6))
    lpd = special.logsumexp(draws.logpdf(y_test), axis=0, b=1 / len(mean)).mean()
    return {"lpd": lpd, "seconds": seconds}


if __name__ == "__main__":
    serve(score)
