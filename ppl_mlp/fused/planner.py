"""A network, its priors and its likelihood, as the kernel's tables."""

import math
from dataclasses import astuple
from typing import Any

import numpy as np

from ppl_mlp.fused import plan
from ppl_mlp.fused.plan import (
    ABSENT,
    LAYER,
    LINEAR,
    LINK,
    PRIOR,
    PRODUCT,
    TERM,
    Floats,
    Plan,
    Table,
)
from ppl_mlp.fused.simd import PARTS, TILE
from ppl_mlp.models import likelihoods, priors, scale_priors
from ppl_mlp.models.layers import INPUT, Link
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.priors import scale_site
from ppl_mlp.target import NetworkProgram

_ACTIVATIONS = {
    "tanh": plan.TANH,
    "relu": plan.RELU,
    "sigmoid": plan.SIGMOID,
    "softplus": plan.SOFTPLUS,
}
# Each is the law of the prior's coordinates, or of the logarithm of its scale.
_PRIORS: dict[type, int] = {
    priors.Flat: plan.FLAT,
    priors.Normal: plan.NORMAL,
    priors.Hierarchical: plan.NORMAL,
    priors.Horseshoe: plan.NORMAL,
    priors.Laplace: plan.LAPLACE,
    priors.StudentT: plan.STUDENT_T,
    priors.ScaleMixture: plan.TWO_GAUSSIANS,
    scale_priors.LogNormal: plan.NORMAL,
    scale_priors.HalfNormal: plan.LOG_HALF_NORMAL,
    scale_priors.HalfCauchy: plan.LOG_HALF_CAUCHY,
}
_LIKELIHOODS: dict[type, int] = {
    likelihoods.Gaussian: plan.LOCATION_SCALE,
    likelihoods.StudentT: plan.LOCATION_SCALE,
    likelihoods.Heteroscedastic: plan.LOCATION_SCALE,
    likelihoods.Laplace: plan.MEDIAN,
    likelihoods.Bernoulli: plan.BERNOULLI,
    likelihoods.Categorical: plan.CATEGORICAL,
    likelihoods.Shares: plan.SHARES,
    likelihoods.Hinge: plan.HINGE,
    likelihoods.Poisson: plan.POISSON,
    likelihoods.NegativeBinomial: plan.OVERDISPERSED,
}

_BLOCK_BYTES = 2**19


def supports(program: NetworkProgram) -> bool:
    """Exact types only: a subclass may have changed the density."""
    network: Any = program.network
    given: Any = program.model
    each = given.likelihood.tasks(network.outputs) + network.tasks
    return (
        type(given) is MLP
        and all(
            type(p) in _PRIORS for p in [*network.priors, *network.likelihood.priors().values()]
        )
        and all(type(task.likelihood) in _LIKELIHOODS for task in each)
        and network.layers.activation in _ACTIVATIONS
    )


def make_plan(program: NetworkProgram) -> Plan:
    layers = program.layers
    columns = 1 + layers.inputs + program.network.outputs + 1
    first: dict[str | None, int] = {None: 0, INPUT: 1}
    top = columns
    for layer, units in list(layers.units.items())[1:]:
        first[layer], top = top, top + units
    deltas = top - columns
    stride = (top + deltas + PARTS) * TILE
    terms, constants = _terms(program, first)
    return Plan(
        *_passes(program, first, deltas),
        _links(program, first, deltas),
        _priors(program),
        terms,
        constants,
        columns,
        deltas,
        stride,
        block=max(4, _BLOCK_BYTES // (4 * stride)),
    )


def _passes(
    program: NetworkProgram, first: dict[str | None, int], deltas: int
) -> tuple[Table, Table]:
    layers = program.layers
    rows = []
    products: list[tuple[int, ...]] = []
    for layer, units in list(layers.units.items())[1:]:
        incoming = len(products)
        for link in layers.links:
            if link.layer == layer:
                products.append(
                    (program.span(link).start, link.fan_in, 1, first[link.source], link.fan_in)
                )
        outgoing = len(products)
        for link in layers.links:
            if link.source == layer:
                products.append(
                    (
                        program.span(link).start,
                        1,
                        link.fan_in,
                        first[link.layer] + deltas,
                        link.units,
                    )
                )
        activation = LINEAR if layer in layers.heads else _ACTIVATIONS[layers.activation]
        rows.append((first[layer], units, activation, incoming, outgoing, len(products)))
    return np.array(rows, LAYER), np.array(products, PRODUCT)


def _start(program: NetworkProgram, site: str) -> int:
    return program.sites[site].start if site in program.sites else ABSENT


def _links(program: NetworkProgram, first: dict[str | None, int], deltas: int) -> Table:
    rows = []
    for link in program.layers.links:
        scaling = (ABSENT, ABSENT, 1.0, 0.0)
        if isinstance(prior := program.network.prior_of(link), priors.LearnedScales):
            units = _start(program, scale_site(link.source)) if link.source else ABSENT
            layer = _start(program, scale_site(link.name))
            scaling = (layer, units, link.fan_in**-0.5, prior.widest**-2)
        place = (program.span(link).start, first[link.layer] + deltas, link.units)
        rows.append((*place, first[link.source], link.fan_in, *scaling))
    return np.array(rows, LINK)


def _priors(program: NetworkProgram) -> Table:
    network = program.network
    laws = {site: _law(prior) for site, prior in network.likelihood.priors().items()}
    for link in program.layers.links:
        prior = network.prior_of(link)
        laws[prior.site(link)] = _law(prior, link)
        if isinstance(prior, priors.LearnedScales):
            if own := prior.layer_prior(link):
                laws[scale_site(link.name)] = _law(own)
            if link.source:
                laws[scale_site(link.source)] = _law(prior.unit_prior)
    rows = [(laws[n][0], s.span.start, s.span.stop, *laws[n][1:]) for n, s in program.sites.items()]
    return np.array(rows, PRIOR)


def _law(prior: Any, link: Link | None = None) -> tuple[float, ...]:
    """The fields of PRIOR, less the span."""
    kind = _PRIORS[type(prior)]
    if link is None:
        return (kind, *(0.0, *astuple(prior))[-2:], 0.0, 0.0)
    if isinstance(prior, priors.ScaleMixture):
        return kind, 0.0, prior.scale1, prior.pi, prior.scale2
    scale = prior.scale_of(link) if isinstance(prior, priors.OneScale) else 1.0
    return kind, 0.0, scale, getattr(prior, "df", 0.0), 0.0


def _terms(program: NetworkProgram, first: dict[str | None, int]) -> tuple[Table, Floats]:
    constants: list[float] = []
    terms = [_task_terms(program, task, first, constants) for task in program.network.tasks]
    return np.concatenate(terms), np.array(constants, np.float32)


def _task_terms(
    program: NetworkProgram,
    task: likelihoods.Task,
    first: dict[str | None, int],
    constants: list[float],
) -> Table:
    """Appends the logs of the task's fixed parameters to `constants`."""
    likelihood, columns, prefix = task
    count = 1 if isinstance(likelihood, likelihoods.AmongClasses) else len(columns)
    each = np.arange(count)
    terms = np.full(count, ABSENT, TERM)
    terms["kind"] = _LIKELIHOODS[type(likelihood)]
    terms["target"] = 1 + program.layers.inputs + columns.start + each
    terms["head"] = first[prefix + likelihoods.OUTPUT] + each
    terms["units"] = program.layers.heads[prefix + likelihoods.OUTPUT] // count
    terms["min_variance"] = np.square(getattr(likelihood, "rounding", 0.0)) / 12

    def locate(site: str, fixed: Any) -> Table:
        if prefix + site in program.sites:
            return program.sites[prefix + site].start + each
        constants.extend(np.log(np.broadcast_to(fixed, count)))
        return program.dim + len(constants) - count + each

    if isinstance(likelihood, likelihoods.LocationScale):
        terms["noise"] = locate(likelihoods.NOISE, likelihood.noise)
        if likelihood.tails is not None:
            terms["df"] = locate(likelihoods.EXCESS_DF, likelihood.tails)
            terms["min_df"] = likelihoods.MIN_DF * (likelihoods.EXCESS_DF in likelihood.priors())
    if isinstance(likelihood, likelihoods.Heteroscedastic):
        terms["shift"] = first[prefix + likelihoods.NOISE_HEAD] + each
        terms["bound"] = likelihood.bound
    if isinstance(likelihood, likelihoods.Hinge):
        terms["log_factor"] = math.log(likelihood.penalty)
    if isinstance(likelihood, likelihoods.Counting):
        terms["log_factor"] = np.log(likelihood.baseline or 1.0)
    if isinstance(likelihood, likelihoods.NegativeBinomial):
        terms["noise"] = locate(likelihoods.CONCENTRATION, likelihood.concentration)
    return terms
