"""The program of a Pyro model of any signature, bound to its arguments."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.infer import infer_discrete
from torch import Tensor
from torch.distributions import VonMises

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.requirements import Requirement, Unmet
from ppl_mlp.density.consistency import close, trial_positions
from ppl_mlp.density.execution import Execution, Site, batch_shape_of, is_deterministic, lay_out
from ppl_mlp.density.functions.arguments import Arguments, AtOrigin, is_flat
from ppl_mlp.density.functions.enumeration import (
    check_enumerable,
    common_scale,
    enumerated_sites,
    first_free_dim,
    marginalised,
    vectorisable,
)
from ppl_mlp.density.functions.family import unwrapped
from ppl_mlp.density.functions.ordinary_parameters import WithPriors
from ppl_mlp.density.functions.sites import check_shapes, is_outside, site_log_prob
from ppl_mlp.density.numerics import in_double, lenient
from ppl_mlp.density.prior_draws import near_prior_median
from ppl_mlp.density.program import Densities, Model, Program
from ppl_mlp.models.network import refuse_training_mode
from ppl_mlp.rows import Rows

NO_PREDICTIONS = (
    "This needs a model that predicts targets from inputs, fitted as fit(model, X, y). A fit with "
    "`data` has `draws`, `predictive(data)`, `diagnose()` and `to_arviz()`."
)
_FEWEST_ROWS = 4


class Terms(NamedTuple):
    """The parts of a model's log density, by the name of their site."""

    log_jacobian: Tensor
    prior: dict[str, Tensor]
    likelihood: dict[str, Tensor]
    """These are of observed sites and factors, and of whatever depends on a discrete site."""


def callable_of(model: Model, arguments: Arguments, x: Tensor) -> tuple[Model, WithPriors]:
    """Return ``function(x, y)``, which runs `model` on the rows `x` of its arguments' table."""
    refuse_training_mode(model)
    with_priors = WithPriors(function := partial(_call, model, arguments), x)
    return with_priors if with_priors.is_needed else function, with_priors


def _call(model: Model, arguments: Arguments, x: Tensor, y: Tensor | None) -> Any:
    with AtOrigin():
        return model(**arguments.of(x))


def sample_nodes(trace: Any) -> dict[str, Any]:
    nodes = poutine.util.prune_subsample_sites(trace).nodes
    return {name: node for name, node in nodes.items() if node["type"] == "sample"}


class JointProgram(Program):
    """Wraps ``model(**data)``, which has a joint density but no targets to predict.

    If its likelihood proves to be a sum over rows of its arguments, those are the target's rows,
    so minibatches and vectorised tapes serve it. Otherwise the target has one row, which stands for
    all the data. Either way the target's `y` is 1.
    """

    predicts = False

    def __init__(self, model: Model, data: Mapping[str, Any]) -> None:
        self.model, self.output_dtype = model, torch.float64
        self._bind(Arguments(dict(data)), torch.float32)
        nodes = sample_nodes(self._trace(self.example))
        self.discrete = enumerated_sites(nodes)
        self._first_free_dim = first_free_dim(nodes)
        self.sites = lay_out(nodes, self.discrete)
        self.dim = max(site.span.stop for site in self.sites.values())
        self.linear = torch.arange(self.dim)
        self.deterministic = tuple(name for name, node in nodes.items() if is_deterministic(node))
        self.observations = {
            name: node["value"]
            for name, node in nodes.items()
            if node["is_observed"] and not (is_deterministic(node) or isinstance(node["fn"], Unit))
        }
        """This holds the value of each observed site, factors aside."""
        for name in (
            name for name, own in self.observations.items() if not isinstance(own, Tensor)
        ):
            raise ValueError(
                f"Site {name!r} observes a {type(self.observations[name]).__name__}; Pyro needs a "
                "tensor. Convert it in `data`, with torch.as_tensor."
            )
        scales = (torch.as_tensor(nodes[name]["scale"]) for name in self.observations)
        self.is_weighted = any(((scale != 0) & (scale != 1)).any() for scale in scales)
        self._angles = [k for k in self.sites if isinstance(unwrapped(nodes[k]["fn"]), VonMises)]
        check_shapes(nodes, enumerates=bool(self.discrete))
        self.flat = tuple(name for name in self.sites if is_flat(nodes[name]["fn"]))
        values = [*data.values(), *(node["value"] for node in nodes.values())]
        if any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in values):
            self._bind(self._arguments, torch.float64)
        self.by_row: tuple[str, ...] = ()
        """These terms of the likelihood have the rows as their first axis."""
        positions = trial_positions(self)
        if self.discrete:
            check_enumerable(self.execute(positions[0], self.example).messages, self.discrete)
        self.is_precise = True  # Without rows nothing is vectorised, so this costs no time.
        try:
            self.terms(positions[0], self.example)
        except (RuntimeError, TypeError, AssertionError):  # A real fault recurs just below.
            self.is_precise, self.output_dtype = False, self.dtype
        whole = [self.terms(position, self.example) for position in positions]
        if not _alike(whole[0], self.terms(positions[0], self.example)):
            raise ValueError(
                "The model gives another density each time it runs with the same values of its "
                "sites. Draw random numbers with pyro.sample, call eval() on any module, and do "
                "not change the arguments in place."
            )
        self._factors = tuple(
            name
            for name in whole[0].likelihood
            if name in nodes and isinstance(nodes[name]["fn"], Unit)
        )
        self._mixed = tuple(name for name in self.sites if name not in whole[0].prior)
        self.row_size = sum(term.numel() for term in whole[0].likelihood.values())
        self._find_rows(positions, whole)

    def _bind(self, arguments: Arguments, dtype: torch.dtype) -> None:
        x = arguments.table(dtype)
        self._arguments, self.dtype, self.data = arguments, dtype, Rows(x, x.new_ones(len(x)))
        self.prior_rows = self.data.take(slice(2))
        self.example = self.prior_rows.x
        self.function, with_priors = callable_of(self.model, arguments, self.example)
        self._starts = with_priors.starts
        self.notes = (with_priors.note,) if self._starts else ()

    def _find_rows(self, positions: Tensor, whole: list[Terms]) -> None:
        """Take the longest observed site's first axis for rows, if other choices of them agree."""
        lengths = {name: len(term) for name, term in whole[0].likelihood.items() if term.dim()}
        rows, plain = max(lengths.values(), default=0), self._arguments
        if rows < _FEWEST_ROWS or not (arguments := plain.with_rows(rows)).columns:
            return
        by_row = tuple(name for name, length in lengths.items() if length == rows)
        # A statistic of the rows, such as a mean or a count of groups, differs between these.
        backwards = torch.arange(rows).flip(0)
        choices = [backwards[: rows // 3 + 2], backwards[[-1, -1]], backwards[:1]]
        with contextlib.suppress(Exception):  # Such a model may do anything with other rows.
            self._bind(arguments, self.dtype)
            rebuilt = arguments.of(self.data.x)
            if all(_same(rebuilt[name], plain.given[name]) for name in arguments.columns) and all(
                _alike(self.terms(position, self.data.x[chosen]), _of_rows(terms, by_row, chosen))
                for position, terms in zip(positions, whole, strict=True)
                for chosen in choices
            ):
                self.by_row, self.is_precise, self.row_size = by_row, False, 1
                return
        self._bind(plain, self.dtype)

    @property
    def has_rows(self) -> bool:
        return bool(self.by_row)

    def is_pointwise(self, name: str, term: Tensor) -> bool:
        """Say whether each element of this term of the likelihood is one observation's.

        Beside observed sites a factor is a penalty, unless it is of their rows. A factor or a
        marginal of one number is a likelihood that does not factorise.
        """
        if name in self._factors and self.observations:
            return name in self.by_row
        return term.numel() > 1 or (name in self.observations and not self.discrete)

    @property
    def unmet(self) -> Unmet:
        found: dict[Requirement, str] = {}
        if self.flat:
            found["draws from the prior"] = f"site {self.flat[0]!r} has an improper one. Use NUTS."
        elif self._mixed:
            found["draws from the prior"] = (
                f"that of site {self._mixed[0]!r} depends on a discrete site. Use NUTS."
            )
        if self.discrete:
            found["continuous sites"] = f"site {self.discrete[0]!r} is discrete. Use SVI."
        if not self.has_rows:
            found["independent rows"] = (
                "this likelihood is not a sum over the rows of tensors in `data`. Use Laplace."
            )
        return found

    def check_observations(self) -> None:
        """Refuse observed values that no parameters could make possible."""
        for name, value in self.observations.items():
            if value.isnan().any():
                raise ValueError(
                    f"Site {name!r} observes NaN, which spoils the gradient even under a mask. "
                    "Fill it in, as by nan_to_num(), and leave it out with poutine.mask."
                )

    def impossible(self, positions: Tensor) -> dict[str, float]:
        """Return the share of `positions` at which each site observes an impossible value."""

        def any_outside(position: Tensor) -> dict[str, Tensor]:
            with self._running(position) as execution:
                with execution:
                    self._enumerating(self.data.x)
                return {name: is_outside(execution.messages[name]) for name in self.observations}

        found = self.over_data(any_outside, positions) if self.observations else {}
        return {name: float(each.float().mean()) for name, each in found.items() if each.any()}

    def initial(self, chains: int, generator: torch.Generator, data: Rows | None = None) -> Tensor:
        return near_prior_median(self, self._starts, chains, generator)

    @contextlib.contextmanager
    def _running(self, position: Tensor) -> Iterator[Execution]:
        wanted = self.is_precise or position.dtype == self.output_dtype == torch.float64
        with unvalidated(), in_double(wanted), lenient():
            yield Execution(self.sites, position, "", skipped=self.discrete)

    def execute(self, position: Tensor, x: Tensor, y: Tensor | None = None) -> Execution:
        with self._running(position) as execution, execution:
            self._enumerating(x, y)
        return execution

    def _enumerating(self, x: Tensor, y: Tensor | None = None) -> Any:
        if not self.discrete:
            return self.function(x, y)
        return poutine.enum(self.function, first_available_dim=self._first_free_dim)(x, y)

    def run(self, batch: Rows) -> Any:
        return self.function(batch.x, batch.y)

    def terms(self, position: Tensor, x: Tensor) -> Terms:
        with self._running(position) as execution:
            with execution, poutine.trace() as tracing:
                self._enumerating(x)
            nodes = {
                k: node for k, node in execution.messages.items() if not is_deterministic(node)
            }
            log_probs = {
                k: site_log_prob(node, apart=not self.discrete) for k, node in nodes.items()
            }
            summed, marginals = list[str](), list[Tensor]()
            if self.discrete:
                scale = common_scale(nodes, self.discrete)
                summed, marginals = marginalised(tracing.trace, log_probs, scale)
            terms = Terms(execution.log_jacobian(), {}, {})
        for name in (name for name in nodes if name not in summed):
            (terms.likelihood if nodes[name]["is_observed"] else terms.prior)[name] = log_probs[
                name
            ]
        names = [name for name in summed if name in self.observations]
        if not len(names) == len(marginals) == 1:
            names = [f"marginal_{i}" for i in range(len(marginals))]
        terms.likelihood.update(zip(names, marginals, strict=True))
        return terms

    def densities(self, position: Tensor, batch: Rows) -> Densities:
        log_jacobian, prior, likelihood = self.terms(position, batch.x)
        if not self.has_rows:
            return Densities(log_jacobian + _total(prior), _total(likelihood) * batch.y)
        by_row = [likelihood.pop(name).reshape(batch.rows, -1).sum(1) for name in self.by_row]
        found = sum(by_row[1:], by_row[0])
        found = found if batch.weight is None else found * batch.weight
        return Densities(log_jacobian + _total(prior | likelihood), found)

    def row_weights(self, x: Any, y: Any) -> Tensor:
        """A row gets the largest of its observations' scales."""
        sites = self.execute(x.new_zeros(self.dim), x).messages
        scales = (torch.as_tensor(sites[name]["scale"]).double() for name in self.observations)
        found = [
            s.reshape(len(x), -1).amax(1) if s.shape[:1] == (len(x),) else s.max() for s in scales
        ]
        return torch.stack([each.expand(len(x)) for each in found]).amax(0)

    def log_prior(self, position: Tensor) -> Tensor:
        return self.densities(position, self.prior_rows.to(position)).log_prior

    def log_densities(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log prior and the log likelihood of all the data, each as ``(draws,)``."""

        def both(position: Tensor) -> dict[str, Tensor]:
            log_prior, by_row = self.densities(position, self.data)
            return {"prior": log_prior, "likelihood": by_row.sum(dtype=torch.float64)}

        found = self.over_data(both, positions)
        return found["prior"], found["likelihood"]

    def site_log_priors(self, position: Tensor) -> dict[str, Tensor]:
        return {name: t.sum() for name, t in self.terms(position, self.example).prior.items()}

    @property
    def site_dtype(self) -> torch.dtype:
        return self.output_dtype

    def named(self, positions: Tensor) -> dict[str, Tensor]:
        """An angle's draws are gathered within half a turn of their circular mean."""
        found = super().named(positions)
        for name in self._angles:
            centre = torch.atan2(found[name].sin().mean(0), found[name].cos().mean(0))
            found[name] = centre + (found[name] - centre + math.pi) % math.tau - math.pi
        return found

    def was_given(self, data: Mapping[str, Any]) -> bool:
        """Say whether the tensors in `data` are those that the model was fitted to."""
        own = self._arguments.given
        pairs = ((v, own.get(k)) for k, v in data.items() if isinstance(v, Tensor))
        return all(torch.is_tensor(b) and a.shape == b.shape and _same(a, b) for a, b in pairs)

    def derived(self, positions: Tensor) -> dict[str, Tensor]:
        """Return the deterministic sites, and a draw of the discrete ones, as ``(draws, ...)``."""

        def values(position: Tensor) -> dict[str, Tensor]:
            def conditioned() -> None:
                with self._running(position) as execution, execution:
                    self.function(self.data.x, None)

            run: Any = conditioned
            if self.discrete:
                run = infer_discrete(conditioned, self._first_free_dim)
            nodes: Any = poutine.trace(run).get_trace().nodes
            return {name: nodes[name]["value"] for name in (*self.discrete, *self.deterministic)}

        with vectorisable():
            return self.over_data(values, positions) if self.discrete + self.deterministic else {}

    def simulated(self, positions: Tensor) -> dict[str, Tensor]:
        """Draw each observed site again, given the other sites' values, as ``(draws, ...)``."""

        def values(position: Tensor) -> dict[str, Tensor]:
            with self._running(position) as execution:
                with execution:
                    self.function(self.data.x, None)
                fns = {name: execution.messages[name]["fn"] for name in self.observations}
                return {
                    name: fn.expand(batch_shape_of(fn, self.observations[name])).sample()
                    for name, fn in fns.items()
                }

        return self.over_data(values, positions)

    def over_data(self, function: Any, positions: Tensor) -> dict[str, Tensor]:
        """Stack a dict of tensors over `positions`, for a `function` that runs all the data."""
        parts = []
        with isolated(0), torch.no_grad():
            for some in (positions[p] for p in chunks(len(positions), self.data.rows * self.width)):
                try:
                    parts.append(torch.vmap(function, randomness="different")(some))
                except RuntimeError:  # vmap refuses some operations. A real fault recurs.
                    parts += [{k: v[None] for k, v in function(at).items()} for at in some]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    @property
    def width(self) -> int:
        return min(self.dim, 256) + self.row_size

    @property
    def factor_width(self) -> int:
        return 0

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(NO_PREDICTIONS)

    _describe = check = outputs = distribution = factors = prior_precision = _refuse


class UnboundProgram(JointProgram):
    """The program of a loaded fit, which knows the names of its sites but has no data to run on."""

    def __init__(self, model: Model, continuous: Iterable[str], discrete: tuple[str, ...]) -> None:
        self.model, self.discrete, self.data = model, discrete, Rows(torch.empty(0))
        self.sites, self._arguments = dict.fromkeys(continuous, Site(0, ())), Arguments({})


def _total(terms: Mapping[str, Tensor]) -> Tensor:
    zero = torch.zeros((), dtype=torch.float64)
    return sum((term.sum(dtype=torch.float64) for term in terms.values()), zero)


def _of_rows(terms: Terms, by_row: tuple[str, ...], chosen: Any) -> Terms:
    kept = {name: terms.likelihood[name][chosen] for name in by_row}
    return terms._replace(likelihood=terms.likelihood | kept)


def _alike(a: Terms, b: Terms) -> bool:
    return all(
        ours.keys() == theirs.keys()
        and all(close(ours[name].flatten(), theirs[name].flatten(), 1e-5) for name in ours)
        for ours, theirs in zip(a[1:], b[1:], strict=True)
    )


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
