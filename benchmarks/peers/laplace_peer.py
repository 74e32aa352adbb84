"""laplace-torch on given weights, with whichever of its backends is fastest."""

import time
import warnings

import numpy as np
import torch
from laplace import Laplace
from laplace.curvature import AsdlGGN, BackPackGGN, CurvlinopsGGN
from resnet import with_new_head
from serving import serve
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

warnings.simplefilter("ignore")

# The others build each row's whole Jacobian for a diagonal, which takes minutes.
BACKENDS = {
    "full": (CurvlinopsGGN, AsdlGGN),
    "kronecker": (CurvlinopsGGN, AsdlGGN, BackPackGGN),
    "diagonal": (AsdlGGN, BackPackGGN),
    "last_layer": (CurvlinopsGGN, AsdlGGN),
}
STRUCTURES = {"full": "full", "kronecker": "kron", "diagonal": "diag", "last_layer": "full"}


def network(arrays: dict[str, torch.Tensor]) -> nn.Module:
    layers: list[nn.Module] = []
    for name in (key.removesuffix("_bias") for key in arrays if key.endswith("_bias")):
        layer = nn.Linear(*arrays[f"{name}_weight"].shape[::-1])
        layer.weight.data, layer.bias.data = arrays[f"{name}_weight"], arrays[f"{name}_bias"]
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def approximate(path: str, curvature: str, prior_sd: float) -> dict:
    arrays = {name: torch.from_numpy(values) for name, values in np.load(path).items()}
    rows = DataLoader(TensorDataset(arrays["x"], arrays["y"]), batch_size=500)
    runs = []
    for backend in BACKENDS[curvature]:
        started = time.perf_counter()
        found = Laplace(
            network(arrays),
            "classification",
            subset_of_weights="last_layer" if curvature == "last_layer" else "all",
            hessian_structure=STRUCTURES[curvature],
            prior_precision=prior_sd**-2,
            backend=backend,
        )
        found.fit(rows)
        evidence = found.log_marginal_likelihood().item()
        fitted = time.perf_counter()
        parts = [found._glm_predictive_distribution(x)[1] for x in arrays["new"].split(25)]
        runs.append(
            {
                "evidence": evidence,
                "variances": torch.cat(parts).diagonal(dim1=1, dim2=2),
                "fitting": fitted - started,
                "predicting": time.perf_counter() - fitted,
            }
        )
    return runs[0] | {stage: min(run[stage] for run in runs) for stage in ("fitting", "predicting")}


def _train(head: nn.Linear, x: torch.Tensor, y: torch.Tensor, precision: float) -> None:
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        penalty = precision * sum(each.square().sum() for each in head.parameters()) / 2
        value = nn.functional.cross_entropy(head(x), y) + penalty / len(x)
        value.backward()
        return value

    optimizer.step(loss)


def on_frozen_features(path: str, size: int, rounds: int) -> dict:
    """Alternate L-BFGS with the prior of greatest evidence, on features that are computed once.

    Left to itself, laplace-torch would run the frozen layers again for every pass.
    """
    saved = torch.load(path)
    module, y = with_new_head(saved["weights"], size, 10), saved["y"]

    @torch.no_grad()
    def features(images: torch.Tensor) -> tuple[torch.Tensor, float]:
        started = time.process_time()
        found = torch.cat([module.features(part) for part in images.split(100)])
        return found, time.process_time() - started

    (x, frozen), (new, frozen_new) = features(saved["x"]), features(saved["new"])
    rows, results = DataLoader(TensorDataset(x, y), batch_size=len(x)), {}
    for structure in ("diag", "kron"):  # The first also starts the library up.
        head = nn.Sequential(nn.Identity(), nn.Linear(512, 10))  # It refuses a single layer.
        precision, started = 1.0, time.process_time()
        head[1].load_state_dict(module.fc.state_dict())
        for _ in range(rounds):
            _train(head[1], x, y, precision)
            found = Laplace(
                head,
                "classification",
                subset_of_weights="last_layer",
                hessian_structure=structure,
                prior_precision=precision,
                backend=AsdlGGN,
            )
            found.fit(rows)
            found.optimize_prior_precision("glm", method="marglik", init_prior_prec=precision)
            precision = float(found.prior_precision)
        fitting = frozen + time.process_time() - started
        for link in ("probit", "mc", "bridge_norm"):
            started = time.process_time()
            parts = [found(part, link_approx=link, n_samples=2000) for part in new.split(100)]
            results[f"{structure}, {link}"] = {
                "probs": torch.cat(parts),
                "fitting": fitting,
                "predicting": frozen_new + time.process_time() - started,
            }
    return {"frozen": frozen, "results": results}


if __name__ == "__main__":
    serve(approximate, on_frozen_features)
