"""Estimators of the ELBO and its gradient, and the Adam steps that maximise it.

The parameters are `mu` and `rho` concatenated, ``(2 * dim,)``, with ``sd = softplus(rho)``. A
step's objective is ``E[log likelihood] - kl_weight * KL(q, prior)``. The KL's prior term is a Monte
Carlo estimate, which serves any prior, and its entropy term is exact.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_mlp.density import Target, inner_loop
from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.inference.noise import Normals
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import ALL_ROWS, Batches
from ppl_mlp.models.layers import WeightBlock, plain_product

Estimator = Callable[[Target, Tensor, Tensor, float, Tensor | None], tuple[Tensor, Tensor]]

GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


def _entropy(sd: Tensor) -> Tensor:
    return sd.log().sum() + len(sd) * GAUSSIAN_ENTROPY


def elbo_and_gradient(
    target: Target, parameters: Tensor, noise: Tensor, kl_weight: float, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Estimate the ELBO and its gradient without bias, by the reparameterisation trick.

    `noise` holds standard normals ``(samples, dim)``. All rows share each draw of the weights.
    """
    mu, rho = parameters.chunk(2)
    sd, elbo_gradient = softplus(rho), torch.empty_like(parameters)
    by_mu, by_rho = elbo_gradient.chunk(2)
    value, gradient = target.value_and_grad(
        mu.addcmul(sd, noise), rows=rows, prior_weight=kl_weight
    )
    value = value.mean() + kl_weight * _entropy(sd)
    by_mu.copy_(_mean(gradient))
    torch.add(_mean(gradient.mul_(noise)), sd.reciprocal_(), alpha=kl_weight, out=by_rho)
    by_rho.mul_(torch.sigmoid(rho, out=sd))
    return value, elbo_gradient


def _mean(samples: Tensor) -> Tensor:
    """Average over the first axis, avoiding torch's slow copy when there is one sample."""
    return samples[0] if len(samples) == 1 else samples.mean(0)


def local_elbo_and_gradient(
    network: MLPWeights,
    generator: torch.Generator,
    target: Target,
    parameters: Tensor,
    noise: Tensor,
    kl_weight: float,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Estimate the ELBO and its gradient by local reparameterisation.

    Each row draws its own pre-activations (Kingma, Salimans and Welling 2015). Given the scales, a
    pre-activation is Gaussian, with mean ``x mu`` and variance ``x^2 sd^2``.
    """
    batch = target.data.take(rows)

    def log_likelihood(mu: Tensor, sd: Tensor, position: Tensor) -> Tensor:
        sds = network.scaled(sd, position)

        def product(block: WeightBlock, means: Tensor, source: Tensor | None) -> Tensor:
            squares = source if source is None or block.is_lookup else source.square()
            variance = plain_product(block, sds[block.name].square(), squares)
            eps = torch.randn(batch.rows, variance.shape[-1], generator=generator).to(batch.x)
            # The 1e-16 keeps the square root's gradient finite at zero variance.
            return plain_product(block, means, source) + (variance + 1e-16).sqrt() * eps

        heads = network.layers.forward(network.scaled(mu, position), batch.x, product).outputs
        return network.log_likelihood(heads, position, batch)

    with torch.enable_grad():
        parameters = parameters.detach().requires_grad_()
        mu, rho = parameters.chunk(2)
        sd = softplus(rho)
        positions = mu + sd * noise
        log_prior, prior_gradient = target.prior_value_and_grad(positions.detach())
        fit = torch.stack([log_likelihood(mu, sd, position) for position in positions]).mean()
        value = target.rows / batch.rows * fit + kl_weight * _entropy(sd)
        (gradient,) = torch.autograd.grad(
            [value, positions], parameters, [None, prior_gradient * (kl_weight / len(noise))]
        )
    return value.detach() + kl_weight * log_prior.mean(), gradient


@inner_loop
def elbo_steps(
    target: Target,
    state: Tensor,
    noise: Iterable[Tensor],
    rates: Tensor,
    kl_weights: Tensor,
    decays: tuple[float, float],
    stream: Batches = ALL_ROWS,
    estimator: Estimator = elbo_and_gradient,
) -> tuple[Tensor, Tensor]:
    """Take an Adam step for each rate. Return the state, and each step's objective."""
    state, values = state.clone(), []
    for eps, rate, weight, rows in zip(
        noise, rates.tolist(), kl_weights.tolist(), stream, strict=False
    ):
        value, gradient = estimator(target, state[0, 0], eps, weight, rows)
        adam.update(state, gradient[None], rate, decays)
        values.append(value)
    return state, torch.stack(values)


def residual(
    target: Target, mean: Tensor, sd: Tensor, kl_weight: float, stream: Batches, seeds: Tensor
) -> tuple[float, float]:
    """Return how far a fit is from a stationary point of the ELBO, and the standard error of that.

    There the expected gradient is 0, and the expected curvature is ``kl_weight / sd**2``. The
    figure is the mean square of the ELBO's slopes in each coordinate's mean, counted in sds, and in
    its log sd. Each row of `seeds` gives an independent estimate of those, and products of
    different estimates leave their noise out.
    """
    slopes = []
    for eps, rows in zip(Normals(seeds, target.dim, target.x), stream, strict=False):
        eps = torch.cat([eps, -eps])
        gradient = target.value_and_grad(mean.addcmul(sd, eps), rows=rows, weight=1 / kl_weight)[1]
        scaled = (gradient * sd).nan_to_num(0.0, 0.0, 0.0)
        slopes.append(torch.cat([scaled.mean(0), 1 + (scaled * eps).mean(0)]))
    each = torch.stack(slopes).double()
    products = (each * (each.sum(0) - each)).sum(1) / (len(each) - 1) / target.dim
    return float(products.mean()), 2 * float(products.std()) / math.sqrt(len(each))
