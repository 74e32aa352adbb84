"""What inference and prediction need to know of the targets' distribution, beyond its density."""

import contextlib
import math
from typing import Any, ClassVar, Self

import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor, distributions
from torch.distributions import Bernoulli, Categorical, Distribution, Laplace, StudentT, constraints

from ppl_mlp.encoding.targets import Labels, Numbers, Targets
from ppl_mlp.likelihoods import cdfs, moments, tails
from ppl_mlp.likelihoods.distributions import Censored
from ppl_mlp.likelihoods.quantiles import mixture_quantile
from ppl_mlp.rows import Rows

Mask = Tensor | bool
Symmetric = tuple["ObservationModel", Distribution, Tensor]

NO_OFFSET = (
    "An offset adds to one linear predictor, so it needs an MLP or a Network with one target, "
    "other than unordered classes. Your own model can read it from x."
)
NO_TRIALS = (
    'Got trials with {}; expected an MLP or a Network whose likelihood is "binomial" or "auto". '
    "A count without a limit takes `exposure`."
)

_FAR_TAIL = 1e-7
"""A smaller probability has lost digits in `cdf`, and is taken from `log_tail` instead."""


class ObservationModel:
    """Interprets a distribution of the targets, for inference and prediction.

    The defaults serve torch's own distributions, and so any user's Pyro function. A `Likelihood`
    overrides those that do not suit it. A distribution's batch shape is ``(draws, rows, ...)``.
    """

    is_generative = True
    """False for a pseudo-likelihood, from which no targets can be simulated."""
    link_name: ClassVar[str | None] = None
    """The scale of the first head: ``"identity"``, ``"log"``, ``"logit"`` or ``"warped"``."""
    is_ordered: ClassVar[bool] = False
    """Whether the targets are classes with an order."""
    has_odds: ClassVar[bool] = True
    """False if the mean is never a probability, even where it lies between 0 and 1."""
    takes_trials: ClassVar[bool] = False
    """Whether the targets count successes out of each row's trials."""
    correlates_targets: ClassVar[bool] = False
    """Whether the noise of several targets has inferred correlations."""

    @property
    def floored(self) -> bool | tuple[bool, ...]:
        """Say whether predictions below 0 are raised to it: for all outputs, or for each."""
        return False

    def of_column(self, column: int) -> Self:
        """Return the observation model of the target column at this position."""
        return self

    def check_rows(self, rows: Rows, targets: Targets) -> None:
        """Refuse the row options that this model cannot take, or that contradict the targets."""
        if rows.offset is not None:
            raise ValueError(NO_OFFSET)
        if rows.trials is not None:
            raise ValueError(NO_TRIALS.format("your own model"))
        if rows.precision is not None:
            raise ValueError(
                'weight_type="precision" needs an MLP or a Network. Your own model can read the '
                "weights from x, and divide its noise variance by them."
            )
        self._check_censored(rows, targets)

    def _check_censored(self, rows: Rows, targets: Targets) -> None:
        if rows.censored is None:
            return
        if not targets.is_numeric or rows.y.dim() > 1:
            raise ValueError("`censored` needs a single numeric target, as a vector.")
        if targets.is_amount and ((rows.censored < 0) & (rows.y == 0)).any():
            raise ValueError("A target of 0 is marked as censored below, but none is below 0.")

    def for_rows(self, distribution: Any, rows: Rows, row_dims: int) -> Any:
        """Apply the trials or precisions of `rows`. One row's target has `row_dims` dimensions."""
        if rows.precision is None:
            return distribution
        own, kind = distribution, type(distribution)
        precision = rows.precision[(..., *[None] * (row_dims - len(own.event_shape)))]
        if "with_precision" in vars(kind):  # Types must match, since a subclass may differ.
            return own.with_precision(precision)
        if kind is dist.Gamma:
            return kind(own.concentration * precision, own.rate * precision, validate_args=False)
        if kind in (dist.Normal, dist.Laplace, dist.LogNormal, dist.StudentT):
            df = [own.df] if kind is dist.StudentT else []
            scale = own.scale * precision.to(own.loc).rsqrt()
            return kind(*df, own.loc, scale, validate_args=False)
        raise ValueError(
            f"Precision weights divide the noise variance, and {type(self).__name__} has no such "
            'parameter. Use a likelihood such as "gaussian", "student_t" or "gamma", or another '
            "weight_type. For successes pass `trials`, and for counts `exposure`."
        )

    def censored(self, distribution: Any, side: Tensor | None) -> Any:
        """Return a distribution that scores each row by its tail on `side`, where that is not 0."""
        return distribution if side is None else Censored(distribution, side, self.log_tail)

    def log_likelihood(self, distribution: Distribution, batch: Rows) -> Tensor:
        """Return the weighted log density of each row's whole target, as ``(draws, rows)``."""
        shape = distribution.batch_shape + distribution.event_shape
        log_prob = self.censored(distribution, batch.censored).log_prob(batch.y.reshape(shape[1:]))
        if (weight := batch.weight) is not None:
            weight = weight[(..., *[None] * (log_prob.dim() - 1 - weight.dim()))]
            log_prob = torch.where(weight == 0, 0.0, weight * log_prob)
        return log_prob.flatten(2).sum(-1) if log_prob.dim() > 2 else log_prob

    def support(self, distribution: Distribution) -> constraints.Constraint:
        """Return the constraint that encoded targets must meet."""
        return distribution.support or constraints.real

    def check_support(self, distribution: Distribution, y: Tensor, rows: Mask = True) -> None:
        """Refuse targets, in the marked `rows`, that the distribution cannot have produced."""
        outside = ~self.support(distribution).check(y)
        outside = (outside.movedim(0, -1) & rows).movedim(-1, 0)
        if outside.any():
            raise ValueError(
                f"y holds {y[outside][0].tolist()}, which is outside the support of its "
                f"{type(distribution).__name__} likelihood."
            )

    def encoding_for(self, distribution: Distribution, targets: pd.DataFrame) -> Targets:
        """Learn the encoding that a distribution implies: class labels, or numbers as they are."""
        if targets.shape[1] == 1 and isinstance(distribution, Bernoulli):
            count = 2
        elif isinstance(distribution, Categorical):
            count = distribution.logits.shape[-1]
        else:
            return Numbers.learn(targets)
        # The distribution says which classes there are, so the rows may all be of one.
        seen = set(targets.iloc[:, 0].tolist())
        is_one_class = len(seen) == 1 and seen < set(range(count))
        return Labels.learn(targets, range(count) if is_one_class else count)

    def parts(self, distribution: Distribution) -> list[tuple["ObservationModel", Distribution]]:
        """Pair each task's observation model with its own distribution."""
        return [(self, distribution)]

    def function(self, distribution: Distribution) -> Tensor:
        """Return what the model predicts apart from noise: means, or class probabilities.

        Where the tails are too heavy for a mean, the location stands in.
        """
        if isinstance(distribution, Categorical):
            return distribution.probs
        if isinstance(distribution, distributions.HalfCauchy):
            return distribution.scale  # This is its median.
        mean = moments.mean(distribution)
        return distribution.loc if mean.isnan().any() and hasattr(distribution, "loc") else mean

    def symmetric(self, distribution: Distribution, y: Tensor) -> Symmetric:
        """Return a model, its distribution and `y`, on the scale where residuals are judged."""
        return self, distribution, y

    def has_noise(self, distribution: Distribution) -> bool:
        """Say whether targets are numbers that scatter around the function, rather than classes."""
        over_classes = Bernoulli | Categorical | distributions.OneHotCategorical
        return not isinstance(distribution, over_classes)

    def measure(self, distribution: Distribution) -> str:
        """Name the kind of number that `log_likelihood` gives. Only those of one kind compare."""
        return "mass" if cdfs.is_discrete(distribution) else "density"

    def divergence(self, p: Distribution, q: Distribution) -> Tensor:
        """Return KL(p, q), or a quadratic that agrees with it to second order.

        Its Hessian at ``q = p`` is the Fisher information. If this raises `NotImplementedError`,
        the information is estimated from simulated scores.
        """
        if isinstance(p, StudentT) and isinstance(q, StudentT):
            return _student_t_divergence(p, q)
        if isinstance(p, Laplace) and isinstance(q, Laplace):
            return 0.5 * (((q.loc - p.loc) / p.scale) ** 2 + (q.scale / p.scale).log() ** 2)
        if _hides_parameters(q):
            raise NotImplementedError
        return distributions.kl_divergence(p, q)

    def cdf(self, distribution: Distribution, value: Tensor) -> Tensor:
        """Return the probability that each target is at most `value`, which may be any number.

        A subclass may override this, and the log tails, censoring and quantiles then follow it.
        """
        return cdfs.cdf(distribution, value)

    def log_tail(self, distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
        """Return ``log P(Y > value)`` where `side` is 1, and ``log P(Y <= value)`` where it is -1.

        It is accurate far into both tails, and differentiable in the distribution's parameters.
        """
        if cdfs.is_users(self.cdf):
            # A `cdf` that leaves torch, say for SciPy, raises or loses the gradient while fitting.
            with contextlib.suppress(RuntimeError):
                has_gradient = self.cdf(distribution, value).requires_grad
                if has_gradient or not distribution.log_prob(value).requires_grad:
                    return tails.log_tail_from(self.cdf, distribution, value, side)
        return self._log_tail(distribution, value, side)

    def _log_tail(self, distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
        return tails.log_tail(distribution, value, side)

    def capped_mean(self, distribution: Distribution, cap: Tensor) -> Tensor:
        """Return ``E min(Y, cap)``. Of a time, this is the restricted mean."""
        exact = None if cdfs.is_users(self.cdf) else moments.capped_mean(distribution, cap)
        if exact is not None:
            return exact
        bound = getattr(self.support(distribution), "lower_bound", -math.inf)
        low = float(torch.as_tensor(bound).min())
        is_summed = cdfs.is_discrete(distribution) and low > -math.inf
        add_up = moments.capped_sum if is_summed else moments.capped_integral
        return add_up(self.cdf, distribution, self.function(distribution), cap, low)

    def mixture_cdf(self, distribution: Distribution, value: Tensor) -> Tensor:
        """Return the CDF of the equally weighted mixture over draws, as ``(rows, ...)``."""
        found = self.cdf(distribution, value.clamp(-1e100, 1e100)).mean(0)  # Squares stay finite.
        if (far := found < _FAR_TAIL).any():
            log_cdf = self.log_tail(distribution, value, value.new_tensor(-1))
            found = found.where(~far, log_cdf.exp().mean(0))
        return found

    def quantile(self, distribution: Distribution, level: float) -> Tensor:
        """Return a quantile of the equally weighted mixture over draws, as ``(rows, ...)``."""
        return self._quantile(distribution, level, distribution)

    def _quantile(
        self,
        distribution: Distribution,
        level: float,
        guide: Distribution,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Search from the moments of `guide`. The elements marked in `skip` get NaN."""
        side = 1 if 1 - level < _FAR_TAIL else -1

        def tail(value: Tensor) -> Tensor:
            if min(level, 1 - level) < _FAR_TAIL:
                each = self.log_tail(distribution, value, value.new_tensor(side)).exp()
            else:
                each = self.cdf(distribution, value)
            return each.mean(0) if skip is None else each.mean(0).masked_fill(skip, torch.nan)

        return mixture_quantile(tail, side, guide, level)


def _hides_parameters(part: object) -> bool:
    """Say whether torch would take the KL of a transformed distribution's base for its own.

    That is wrong if a transform has parameters, or folds two values into one.
    """
    exact = distributions.Gumbel | distributions.Pareto | distributions.HalfNormal
    if isinstance(part, exact | distributions.HalfCauchy):
        return False
    if isinstance(part, distributions.TransformedDistribution):
        return _hides_parameters(part.base_dist) or not all(map(_is_fixed, part.transforms))
    return isinstance(part, distributions.Independent) and _hides_parameters(part.base_dist)


def _is_fixed(transform: distributions.Transform) -> bool:
    """Say whether a transform is one to one, and certainly has no parameter that may vary."""
    held = (value for name, value in vars(transform).items() if name != "_inv")
    return (
        transform.bijective
        and "_Inverse" not in type(transform).__name__
        and all(
            not each.requires_grad if isinstance(each, Tensor) else isinstance(each, int | float)
            for each in held
        )
    )


def _student_t_divergence(p: StudentT, q: StudentT) -> Tensor:
    """Return half the quadratic form of the Fisher information (Lange, Little and Taylor 1989)."""
    df, moved = p.df, q.df - p.df
    shift, stretch = (q.loc - p.loc) / p.scale, (q.scale / p.scale).log()
    trigammas = torch.polygamma(1, df / 2) - torch.polygamma(1, (df + 1) / 2)
    by_df = trigammas / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    mixed = (df + 1) * shift**2 + 2 * df * stretch**2 - 4 * stretch * moved / (df + 1)
    return 0.5 * (mixed / (df + 3) + by_df * moved**2)


def log_mixture(by_draw: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return each row's weighted log predictive density, from its weighted log likelihoods."""
    count = 1.0 if weight is None else weight
    return count * ((by_draw / count).logsumexp(0) - math.log(len(by_draw)))
