"""MCLMC beside a long run of NUTS, on the default model. Resumable."""

import numpy as np
import pandas as pd
from harness import publish, recipe, stored

from ppl_mlp import MCLMC, NUTS, Method, Posterior, fit
from ppl_mlp.datasets import load_uci

FIGURES = ("r_hat", "r_hat_worst")


def fitted(name: str, method: Method) -> Posterior:
    return fit(recipe("default"), *load_uci(name)[:2], method=method, progress=False)


def summary(name: str, posterior: Posterior) -> dict[str, float]:
    X, y = load_uci(name)[2:]
    figures = {figure: getattr(posterior.diagnose(), figure) for figure in FIGURES}
    return {"lpd": posterior.predict(X).log_prob(y).mean(), **figures}


def against_long_nuts(name: str) -> dict[str, str]:
    ours, nuts = fitted(name, MCLMC()), fitted(name, NUTS(draws=1250))
    a, b = summary(name, ours), summary(name, nuts)
    sds = [posterior.predict(load_uci(name)[2]).function_draws.std(0) for posterior in (ours, nuts)]
    spread = np.median(sds[0] / sds[1])
    return {
        "Ratio of epistemic sd": f"{spread:.2f}",
        "Log density, MCLMC / NUTS": f"{a['lpd']:.2f} / {b['lpd']:.2f}",
        "NUTS's R-hat": f"{b['r_hat']:.2f} / {b['r_hat_worst']:.2f}",
        "NUTS's divergences": f"{nuts.diagnose().divergences / 5000:.0%}",
    }


def agreement() -> None:
    names = ("boston", "yacht")
    rows = {name: stored(f"agreement/{name}", against_long_nuts, name) for name in names}
    publish("agreement", pd.DataFrame(rows).T)


if __name__ == "__main__":
    agreement()
