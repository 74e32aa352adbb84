"""What a posterior says of single weights and inputs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.inference.results import MeanField
from ppl_mlp.models.layers import INPUT
from ppl_mlp.models.priors import scale_site
from ppl_mlp.prediction.state import FitState


def relevance(state: FitState) -> pd.Series:
    site, network = state.program.sites.get(scale_site(INPUT)), state.program.network
    if site is None or not isinstance(network, MLPWeights):
        raise ValueError(
            "This model has no scale for each input. Fit an MLP whose prior is "
            '"hierarchical" or "horseshoe".'
        )
    logs = torch.cat([some[:, site.span].clone() for some in state.some_positions()])
    if not logs.any():
        raise ValueError(
            "This method left the inputs' scales at 1. Use a sampler, or `importance`."
        )
    scales = np.exp(np.median(logs.numpy(), axis=0))
    layers = network.layers
    by_source = scales[list(layers.scale_of or range(len(scales)))]
    np.maximum.at(by_source, layers.embedding.columns, by_source[layers.embedding.inputs])
    found = pd.Series(by_source[: layers.inputs], state.encoding.inputs.names)
    found = found[layers.dense(torch.ones(layers.inputs)).bool().numpy()]
    return (found / found.max()).rename("relevance")


def _mean_field(state: FitState) -> tuple[MLPWeights, MeanField]:
    network, found = state.program.network, state.approximation
    if not (isinstance(network, MLPWeights) and isinstance(found, MeanField)):
        raise ValueError(
            "A signal-to-noise ratio needs one Gaussian for each weight of an MLP. "
            'Fit one with method="svi".'
        )
    return network, found


def signal_to_noise(state: FitState) -> dict[str, Tensor]:
    """Return ``abs(mean) / sd`` by weight block. A weight that was pruned has 0."""
    network, found = _mean_field(state)
    return network.by_block((found.mean.abs() / found.sd).nan_to_num(0.0))


def pruned(state: FitState, share: float) -> FitState:
    if not 0 <= share < 1:
        raise ValueError(f"Got share={share}; expected a fraction of the weights, such as 0.75.")
    network, found = _mean_field(state)
    ratios = torch.cat([block.ravel() for block in signal_to_noise(state).values()])
    gone = network.coordinates[ratios.argsort(stable=True)[: round(share * len(ratios))]]
    mean, sd = (values.index_fill(0, gone, 0.0) for values in (found.mean, found.sd))
    notes = (*found.notes, f"{share:.0%} of the weights were pruned.")
    return replace(state, approximation=replace(found, mean=mean, sd=sd, notes=notes))
