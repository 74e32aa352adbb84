"""Whether to trust a fit, judged in function space."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, get_args

import pandas as pd
from torch import Tensor

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.pages import fragment
from ppl_mlp.diagnostics import mixing
from ppl_mlp.diagnostics.checks import Checks, no_checks, run_checks
from ppl_mlp.diagnostics.health import Health, bullet, training_health
from ppl_mlp.diagnostics.probes import Probes, probe
from ppl_mlp.diagnostics.residuals import check_monotone, check_residuals, distinct_residuals
from ppl_mlp.findings import Affects, Finding, Verdict, show
from ppl_mlp.inference.method import BuiltIn, Method, Remedies
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.prediction.state import DRAWS_FOR_NEW_LEVELS, FitState
from ppl_mlp.prediction.thinning import ENOUGH

_HEADLINES = {
    "good": "No fault found in the chains, and the predictive checks pass.",
    "unchecked": "No fault found, but this method's uncertainty is untested: run check().",
    "rough": "Use this fit with care: its predictions of new rows are in doubt.",
    "unreliable": "Do not trust this fit.",
}
_HEADLINES_ON_BANDS = {
    "rough": "Predictions of new rows are usable, but the function's bands are rough.",
    "unreliable": "Predictions of new rows are usable, but do not trust the function's bands.",
}
_HEADLINES_ON_PARAMETERS = {
    "good": "No fault found in the chains. Check the model itself, with predictive().",
    "unchecked": "No fault found, but this method's uncertainty is untested: compare it with NUTS.",
    "rough": "Use this fit with care: its draws may not represent the posterior.",
}
_AFFECTED: dict[Affects, str] = {
    "predictions": "Predictions of new rows",
    "bands": "The function's bands near the data",
    "away": "The function's bands away from the data",
}

_FAR_APART = 2.0
"""Beyond this R-hat, the chains are blamed before the model."""
_SUPPORT_ROWS, _SUPPORT_DRAWS = 5000, 50


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """A `verdict` and its reasons. Figures that do not apply to the method are None.

    Attributes:
        records: The `findings` and `notes` as data.
        r_hat, ess: The median over predictions, the log likelihood and the noise.
        r_hat_worst, ess_worst: The bound of the worst 5% of the same.
        table: Those four figures for each kind of quantity. For a fit with `data`, they are all of
            its parameters: the worst is the very worst, and each site's row adds `ess_tail`.
        divergences: Diverging trajectories after warm-up; for MCLMC, steps undone.
        depth_saturation: The share of NUTS's trajectories that were cut short.
        goal_reached: Whether the figures asked for through `Until` were met in time.
        checks: A row for each predictive check that applied: a statistic as ``observed`` in the
            training rows, its ``expected`` value under the fit, the ``lower`` and ``upper`` bounds
            beyond which a gap is both real and large, and whether it ``passed``.
    """

    records: tuple[Finding, ...] = ()
    r_hat: float | None = None
    r_hat_worst: float | None = None
    ess: float | None = None
    ess_worst: float | None = None
    table: pd.DataFrame | None = None
    divergences: int | None = None
    depth_saturation: float | None = None
    goal_reached: bool | None = None
    checks: pd.DataFrame = field(default_factory=no_checks)
    _health: Health | FitState | None = field(default=None, repr=False)
    time: int | None = None
    """If the noise is serially correlated, this is the index of the encoded input that is time."""
    _of_parameters: bool = False

    @classmethod
    def of(cls, approximation: Approximation, found: Iterable[Finding], **figures: Any) -> Self:
        """Join what was `found` in a fit with what its method says of itself."""
        tempering = {"KL weight": approximation.kl_weight, "temperature": approximation.temperature}
        records = (
            *(Finding.fault("verbatim", grave=True, text=each) for each in approximation.problems),
            *approximation.findings,
            *found,
            *[Finding.note("prior")] * (approximation.kind == "prior"),
            *(Finding.note("verbatim", text=each) for each in approximation.notes),
            *(Finding.note("tempered", option=k, value=v) for k, v in tempering.items() if v != 1),
        )
        stats = stats_of(approximation)
        if (diverging := stats.get("steps_undone", stats.get("diverging"))) is not None:
            figures["divergences"] = int(diverging.sum())
        if (saturated := stats.get("reached_max_treedepth")) is not None:
            figures["depth_saturation"] = float(saturated.float().mean())
        return cls(records, **figures)

    def adding(self, *more: Finding) -> Self:
        """Return this diagnosis with `more` findings."""
        return replace(self, records=(*self.records, *more))

    def thinned(self, draws: int) -> Self:
        """Return this diagnosis for the same fit with so many `draws`, and warn if they are few."""
        found = [Finding.note("thinned", draws=draws, error=draws**-0.5)]
        if draws < ENOUGH:
            too_few = Finding.fault("few_draws", enough=ENOUGH, for_new_levels=DRAWS_FOR_NEW_LEVELS)
            show(too_few)
            found.append(too_few)
        kept = (each for each in self.records if each.code not in ("thinned", "few_draws"))
        # Measuring `health` now lets go of the state that holds every draw.
        return replace(self, records=(*kept, *found), _health=self.health)

    @property
    def faults(self) -> list[Finding]:
        return [each for each in self.records if each.severity != "note"]

    @property
    def verdict(self) -> Verdict:
        """``"good"``, ``"rough"`` or ``"unreliable"``. Without chains, the best is "unchecked"."""
        return _verdict_on(self.faults) or ("unchecked" if self.table is None else "good")

    @property
    def findings(self) -> tuple[str, ...]:
        """What is wrong, each with a remedy."""
        return tuple(each.text for each in self.faults)

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know about the method, whatever the verdict."""
        return tuple(each.text for each in self.records if each.severity == "note")

    @property
    def only_bands_in_doubt(self) -> bool:
        """Whether predictions of new rows are usable, whatever the faults."""
        return not (self._of_parameters or self._doubt("predictions"))

    @property
    def headline(self) -> str:
        if self._is_prior and not self.faults:
            return "This is no fit: it shows what the model expects before it sees the rows."
        own = _HEADLINES_ON_PARAMETERS if self._of_parameters else {}
        own = _HEADLINES_ON_BANDS if self.only_bands_in_doubt else own
        return (_HEADLINES | own)[self.verdict]

    @cached_property
    def health(self) -> Health | None:
        """The state of an `MLP`'s layers and curvature. It is measured when first asked for."""
        return training_health(self._health) if isinstance(self._health, FitState) else self._health

    @property
    def _labelled(self) -> list[str]:
        """Return the findings, each under what it blames: the method, the model or the data."""
        return [f"{each.scope.capitalize()}: {each.text}" for each in self.faults]

    @property
    def _is_prior(self) -> bool:
        return any(each.code == "prior" for each in self.records)

    @property
    def _opening(self) -> str:
        return f"Verdict: {self.verdict}. {self.headline}"

    @property
    def _poor_health(self) -> Health | None:
        """Return `health` if it has a finding, unless the fit is good in spite of that."""
        health = None if self.verdict == "good" else self.health
        return health if health and health.findings else None

    def _doubt(self, affected: Affects) -> Verdict | None:
        """A doubt of predictions extends to the bands. Away from the data, a note is one too."""
        reach = get_args(Affects).index
        doubts = [f for f in self.records if f.severity != "note" or f.affects == "away"]
        return _verdict_on([each for each in doubts if reach(each.affects) >= reach(affected)])

    def _doubts_in_words(self) -> list[str]:
        """Give separate verdicts on predictions, and on the bands near the data and away."""
        bands = "untested" if self.table is None else "no fault found"
        clear = {"predictions": "no fault found", "bands": bands, "away": "they rest on the prior"}
        lines = [f"{name}: {self._doubt(key) or clear[key]}." for key, name in _AFFECTED.items()]
        return [] if self._of_parameters or self._is_prior else lines

    def _mixing_cells(self) -> pd.DataFrame | None:
        if self.table is None:
            return None
        r_hat = "{:.3f}" if self._of_parameters else "{:.2f}"
        cells = {
            name: column.map(("{:.0f}" if "ess" in str(name) else r_hat).format)
            for name, column in self.table.items()
        }
        return pd.DataFrame(cells)

    def _remarks(self) -> list[str]:
        lines = ["R-hat and ESS: not applicable."] if self.table is None else []
        if len(self.checks):
            passed = self.checks["passed"]
            lines.append(f"Predictive checks: {passed.sum()} of {len(passed)} passed.")
        if self.divergences is not None:
            lines.append(f"Divergences: {self.divergences}")
        if self.depth_saturation is not None:
            lines.append(f"Trajectories at the depth limit: {self.depth_saturation:.0%}")
        return [*lines, *self.notes]

    def __repr__(self) -> str:
        lines = [self._opening, *map(bullet, self._labelled), ""]
        lines += [*doubts, ""] if (doubts := self._doubts_in_words()) else []
        if (cells := self._mixing_cells()) is not None:
            lines.append(cells.to_string())
        lines += [textwrap.fill(remark, 96) for remark in self._remarks()]
        if self._poor_health is not None:
            lines += ["", "Training health:", repr(self._poor_health)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = self._labelled, self._mixing_cells(), self._doubts_in_words() + self._remarks()
        return fragment("diagnosis", self._opening, *parts, self._poor_health, self.checks)


def diagnose(state: FitState, method: Method | None = None) -> Diagnosis:
    """Run every check that applies. The remedies name the options of `method`.

    Findings on the model come before those on the sampler, which a wrong model often causes,
    unless the chains are far from converged, or only stuck ones make a check fail.
    """
    approximation, probes, remedies = state.approximation, probe(state), remedies_of(method)
    chains = approximation.kind == "chains"
    table = mixing.tabulate(probes) if chains else None
    figures: Any = {} if table is None else table.T["all"].to_dict()
    found, of_model, of_method = list[Finding](), list[Finding](), list[Finding]()
    checks = Checks()
    if approximation.kind != "prior":
        found += [*_check_predictions(probes, chains), *_check_support(state)]
        if probes.finite:
            checks, residuals = run_checks(state), distinct_residuals(state)
            of_model = _likeliest(checks, [*check_residuals(state, residuals)] if residuals else [])
            # A wrong constraint upsets every other check.
            if residuals and (against := list(check_monotone(state, residuals))):
                grave = any(each.is_grave for each in of_model)
                of_model = [replace(f, severity="unreliable") if grave else f for f in against]
    if of_model and (tempering := approximation.tempering):
        # A tempered fit is not expected to reproduce the rows, whether or not its model suits them.
        grave = any(each.is_grave for each in of_model)
        of_model = [Finding.fault("tempered_misfit", grave=grave, tempering=tempering)]
    # Repeated rows upset the chains, and no advice on sampling would help.
    if "repeats" not in checks.causes:
        of_method += mixing.check_chains(state, probes, table, remedies) if chains else ()
        of_method += mixing.check_divergences(stats_of(approximation), remedies)
    # A wrong model, or tempering, also makes a signal look weak.
    if chains and not (of_model or approximation.is_tempered):
        of_method += mixing.check_signal(state, probes)
    converged = not chains or figures.get("r_hat", 9) < _FAR_APART
    if chains and checks.findings and (stuck := mixing.stuck_chains(probes)).any():
        converged = converged and bool(run_checks(state, ~stuck).findings)
    found += [*of_model, *of_method] if converged else [*of_method, *of_model]
    figures |= {"table": table, "checks": checks.table, "time": checks.time, "_health": state}
    last = [Finding.note("hinge")] if state.encoding.targets.is_pseudo else []
    return Diagnosis.of(approximation, found, **figures).adding(*last)


def remedies_of(method: Method | None) -> Remedies:
    return method.remedies if isinstance(method, BuiltIn) else Remedies()


def stats_of(approximation: Approximation) -> Mapping[str, Tensor]:
    return approximation.stats if isinstance(approximation, Draws) else {}


def _verdict_on(doubts: list[Finding]) -> Verdict | None:
    if not doubts:
        return None
    return "unreliable" if any(each.is_grave for each in doubts) else "rough"


def _check_predictions(probes: Probes, is_sampled: bool) -> Iterator[Finding]:
    if not probes.finite:
        yield Finding.fault("undefined" if is_sampled else "optimiser_diverged", grave=True)
    elif probes.has_collapsed:
        yield Finding.fault("no_signal" if is_sampled else "collapsed", grave=True)


def _check_support(state: FitState) -> Iterator[Finding]:
    """A user's distribution may have a support that moves with its parameters."""
    if state.program.network is not None:
        return
    batch = state.unmasked(_SUPPORT_ROWS)
    draws = spaced(state.draws, _SUPPORT_DRAWS)
    components = state.components(batch, draws, linearize=False)
    y = batch.y.reshape((components.batch_shape + components.event_shape)[1:])
    outside = ~state.likelihood.support(components).check(y).expand(components.batch_shape)
    if batch.censored is not None:
        outside = outside & (batch.censored == 0)
    if share := float(outside.flatten(1).any(1).float().mean()):
        yield Finding.fault("outside_support", grave=True, site=state.program.observed, share=share)


def _likeliest(checks: Checks, structure: list[Finding]) -> list[Finding]:
    """Keep the findings on the model that no other one explains, the gravest first."""
    if "repeats" in checks.causes:
        worst = max(checks.findings.values(), key=lambda each: each.is_grave)
        return [replace(checks.findings["repeats", None], severity=worst.severity)]
    found: dict[object, Finding] = {}
    for (cause, target), finding in checks.findings.items():
        own = {each for each, other in checks.findings if other == target}
        if cause in ("likelihood", "exposure"):  # Either fault upsets the other's checks.
            found.setdefault(("distribution", target), finding)
        elif cause != "function" or not (structure or own & {"likelihood", "exposure"}):
            found[cause, target] = finding
    ranked = [*found.values(), *structure]
    if "time" in checks.causes:  # Serial correlation looks like grave structure along time.
        return ranked
    ranked.sort(key=lambda each: not each.is_grave)
    if structure and ranked[0] is structure[0]:  # A missed pattern also misshapes the noise.
        return [each for each in ranked if each is not found.get(("distribution", None))]
    return ranked
