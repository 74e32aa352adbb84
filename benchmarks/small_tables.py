"""The default against a Bayesian linear model and a Gaussian process, on small tables."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from harness import data_file, mean_and_error, publish, recipe, stored
from scipy import stats
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from ppl_mlp import MLP, fit
from ppl_mlp.priors import Hierarchical

FOLDS = KFold(5, shuffle=True, random_state=1)


def ionosphere() -> tuple[Any, Any]:
    table = pd.read_csv(data_file("tables/ionosphere.csv"), header=None)
    return table.iloc[:, :-1].to_numpy(float), pd.factorize(table.iloc[:, -1])[0]


def auto_mpg() -> tuple[Any, Any]:
    path = data_file("tables/auto-mpg.data")
    table = pd.read_csv(path, header=None, sep=r"\s+", na_values="?").dropna()
    return table.iloc[:, 1:8].to_numpy(float), table[0].to_numpy()


TABLES = {
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True),
    "auto-mpg": auto_mpg,
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "wine (cultivars)": lambda: datasets.load_wine(return_X_y=True),
    "ionosphere": ionosphere,
}


def fold(X: Any, y: Any, train: Any, test: Any) -> dict[str, Any]:
    """Each contender's log density of each test row. Baselines come with and without ARD."""

    def ours(model: MLP, method: str) -> Any:
        posterior = fit(model, X[train], y[train], method=method, progress=False)
        return posterior.predict(X[test]).log_prob(y[test])

    Z = StandardScaler().fit(X[train]).transform(X)

    def theirs(estimator: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            estimator.fit(Z[train], y[train])
        if hasattr(estimator, "predict_proba"):
            return np.log(estimator.predict_proba(Z[test])[np.arange(len(test)), y[test]])
        return stats.norm(*estimator.predict(Z[test], return_std=True)).logpdf(y[test])

    found = {
        "default": ours(recipe("default"), "mclmc"),
        "linear": ours(MLP((), prior=Hierarchical(ard=False)), "nuts"),
        "linear, ARD": ours(recipe("linear"), "nuts"),
    }
    if y.dtype.kind == "i":
        return found | {"process": theirs(GaussianProcessClassifier(ConstantKernel() * RBF(3.0)))}
    for label, lengths in {"process": 3.0, "process, ARD": [3.0] * X.shape[1]}.items():
        kernel = ConstantKernel() * RBF(lengths) + WhiteKernel(0.3)
        found[label] = theirs(GaussianProcessRegressor(kernel, normalize_y=True))
    return found | {"linear, ridge": theirs(BayesianRidge())}


if __name__ == "__main__":
    rows = {}
    for name, load in TABLES.items():
        X, y = load()
        found = pd.concat(
            pd.DataFrame(stored(f"small/{name}-{index}", fold, X, y, *split))
            for index, split in enumerate(FOLDS.split(X))
        )
        means = found.mean()
        rows[name] = {
            "Default": f"{means['default']:.3f}",
            "Best linear model": f"{means.filter(like='linear').max():.3f}",
            "Best Gaussian process": f"{means.filter(like='process').max():.3f}",
            "Default less the better": mean_and_error(
                found["default"] - found[means.drop("default").idxmax()], 3
            ),
        }
    publish("small", pd.DataFrame(rows).T)
