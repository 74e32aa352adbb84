"""laplace-torch on given weights, with whichever of its backends is fastest."""

import time
import warnings

import numpy as np
import torch
from laplace import Laplace
from laplace.curvature import AsdlGGN, BackPackGGN, CurvlinopsGGN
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


if __name__ == "__main__":
    serve(approximate)
