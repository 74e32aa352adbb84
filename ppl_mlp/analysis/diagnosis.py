"""Whether to trust a fit, judged in function space."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
from torch import Tensor

from ppl_mlp._internal.pages import fragment
from ppl_mlp.analysis import arviz_compat, findings, mixing
from ppl_mlp.analysis.checks import Checks, no_checks, run_checks
from ppl_mlp.analysis.finding import Finding, Scope, Verdict
from ppl_mlp.analysis.health import Health, bullet, training_health
from ppl_mlp.analysis.probes import Probes, probe
from ppl_mlp.data.targets import is_pseudo
from ppl_mlp.inference.method import BuiltIn, Method, Remedies
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.prediction.state import FitState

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
_SCOPES: dict[Scope, str] = {
    "predictions": "Predictions of new rows",
    "bands": "The function's bands near the data",
    "away": "The function's bands away from the data",
}

_FEWEST_DRAWS, _FAR_APART = 8, 2.0


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """A verdict and its reasons. Figures that do not apply to the method are None.

    Attributes:
        verdict: ``"good"``, ``"rough"`` or ``"unreliable"``; or ``"unchecked"`` for a method
            without chains in which no fault was found.
        findings: What is wrong, each with a remedy.
        notes: What to know about the method, whatever the verdict.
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

    verdict: Verdict
    findings: tuple[str, ...]
    notes: tuple[str, ...]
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
    _doubts: Mapping[Scope, Verdict] | None = None
    """The gravest finding on each scope that has any. Files before format 3 do not say."""
    time: int | None = None
    """If the noise persists over time, this is the encoded input that is time, if any."""
    _of_parameters: bool = False

    @property
    def headline(self) -> str:
        if self._of_parameters:
            return (_HEADLINES | _HEADLINES_ON_PARAMETERS)[self.verdict]
        if self._doubts is not None and "predictions" not in self._doubts:
            return (_HEADLINES | _HEADLINES_ON_BANDS)[self.verdict]
        return _HEADLINES[self.verdict]

    @cached_property
    def health(self) -> Health | None:
        """The state of an `MLP`'s layers and curvature. It is measured when first asked for."""
        return training_health(self._health) if isinstance(self._health, FitState) else self._health

    @property
    def _opening(self) -> str:
        return f"Verdict: {self.verdict}. {self.headline}"

    @property
    def _poor_health(self) -> Health | None:
        """Return `health` if it has a finding, unless the fit is good in spite of that."""
        health = None if self.verdict == "good" else self.health
        return health if health and health.findings else None

    def adding(self, *more: Finding) -> Self:
        """Return this diagnosis with `more` findings, and the gravest of the verdicts."""
        doubts, faults = dict(self._doubts or {}), [each for each in more if each.verdict != "good"]
        for finding in more:
            if finding.verdict != "good" or finding.scope == "away":
                # What is in doubt near the data is so away from them too.
                for scope in get_args(Scope)[: get_args(Scope).index(finding.scope) + 1]:
                    doubts[scope] = _gravest(doubts.get(scope, "rough"), finding.verdict)
        return replace(
            self,
            verdict=_gravest(self.verdict, *(each.verdict for each in faults)),
            findings=(*self.findings, *(each.text for each in faults)),
            notes=(*(each.text for each in more if each.verdict == "good"), *self.notes),
            _doubts=None if self._of_parameters else doubts,
        )

    def _standing(self) -> list[str]:
        """Say apart what holds for predictions, and for the bands near the data and away."""
        if self._doubts is None:
            return []
        bands = "untested" if self.table is None else "no fault found"
        clear = {"predictions": "no fault found", "bands": bands, "away": "they rest on the prior"}
        return [f"{name}: {self._doubts.get(s, clear[s])}." for s, name in _SCOPES.items()]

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
            lines.append(
                f"Predictive checks: {self.checks['passed'].sum()} of {len(self.checks)} passed."
            )
        if self.divergences is not None:
            lines.append(f"Divergences: {self.divergences}")
        if self.depth_saturation is not None:
            lines.append(f"Trajectories at the depth limit: {self.depth_saturation:.0%}")
        return [*lines, *self.notes]

    def __repr__(self) -> str:
        lines = [self._opening, *(bullet(text) for text in self.findings), ""]
        lines += [*self._standing(), ""] if self._doubts is not None else []
        if (cells := self._mixing_cells()) is not None:
            lines.append(cells.to_string())
        lines += [textwrap.fill(remark, 96) for remark in self._remarks()]
        if self._poor_health is not None:
            lines += ["", "Training health:", repr(self._poor_health)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = self.findings, self._mixing_cells(), self._standing() + self._remarks()
        return fragment("diagnosis", self._opening, *parts, self._poor_health, self.checks)


def diagnose(state: FitState, method: Method | None = None) -> Diagnosis:
    """Run every check that applies. The remedies name the options of `method`.

    Findings on the model come before those on the sampler, which a wrong model often causes,
    unless the chains are far from converged, or only stuck ones make a check fail.
    """
    approximation, probes = state.approximation, probe(state)
    remedies = remedies_of(method)
    stats = approximation.stats if isinstance(approximation, Draws) else {}
    chains = approximation.kind == "chains"
    table = _mixing(probes) if chains else None
    figures: Any = {} if table is None else table.T["all"].to_dict()
    found = [Finding("unreliable", problem) for problem in approximation.problems]
    checks, of_model, of_method = Checks(no_checks(), {}), list[Finding](), list[Finding]()
    if approximation.kind != "prior":
        found += findings.check_predictions(probes)
        found += findings.check_support(state)
        if probes.finite:
            checks = run_checks(state)
            of_model = _likeliest(checks, list(findings.check_residuals(state)))
    # Repeated rows upset the chains, and no advice on sampling would help.
    if "repeats" not in checks.causes:
        of_method += mixing.check_chains(state, probes, table, remedies) if chains else ()
        of_method += mixing.check_divergences(stats, remedies)
    if chains and not of_model:  # A wrong model also makes a signal look weak.
        of_method += mixing.check_signal(state, probes)
    converged = not chains or figures.get("r_hat", 9) < _FAR_APART
    if chains and checks.findings and (stuck := mixing.stuck_chains(probes)).any():
        converged = converged and bool(run_checks(state, ~stuck).findings)
    found += [*of_model, *of_method] if converged else [*of_method, *of_model]
    notes = notes_on(approximation)
    if is_pseudo(state.encoding.targets):
        notes += ("The hinge is a pseudo-likelihood: its scores are not probabilities.",)
    return Diagnosis(
        verdict="good" if chains else "unchecked",
        findings=(),
        notes=notes,
        table=table,
        checks=checks.table,
        time=checks.time,
        _health=state,
        **sampler_figures(stats),
        **figures,
    ).adding(*found)


def remedies_of(method: Method | None) -> Remedies:
    return method.remedies if isinstance(method, BuiltIn) else Remedies()


def sampler_figures(stats: Mapping[str, Tensor]) -> dict[str, Any]:
    diverging = stats.get("steps_undone", stats.get("diverging"))
    saturated = stats.get("reached_max_treedepth")
    return {
        "divergences": None if diverging is None else int(diverging.sum()),
        "depth_saturation": None if saturated is None else float(saturated.float().mean()),
    }


def notes_on(approximation: Approximation) -> tuple[str, ...]:
    tempering = {"KL weight": approximation.kl_weight, "temperature": approximation.temperature}
    return approximation.notes + tuple(
        f"The {name} is {value:g}, so this posterior is tempered."
        for name, value in tempering.items()
        if value != 1
    )


def _likeliest(checks: Checks, structure: list[Finding]) -> list[Finding]:
    """Keep the findings on the model that no other one explains, the gravest first."""
    if "repeats" in checks.causes:
        verdict = _gravest(*(each.verdict for each in checks.findings.values()))
        return [checks.findings["repeats", None]._replace(verdict=verdict)]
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
    ranked.sort(key=lambda each: each.verdict != "unreliable")
    if structure and ranked[0] is structure[0]:  # A missed pattern also misshapes the noise.
        return [each for each in ranked if each is not found.get(("distribution", None))]
    return ranked


def _gravest(*verdicts: Verdict) -> Verdict:
    return max(verdicts, key=get_args(Verdict).index)


def _mixing(probes: Probes) -> pd.DataFrame | None:
    """Tabulate R-hat and ESS, or return None if the draws are too few or never vary."""
    figures = {}
    for kind, traces in probes.traces.items():
        spread = traces.flatten(1).std(1, correction=0)
        varying = traces[spread > 1e-12 * traces.flatten(1).abs().amax(1)]
        if len(varying) and traces.shape[2] >= _FEWEST_DRAWS:
            found = arviz_compat.r_hat_and_ess(varying.numpy())
            figures[kind] = np.nan_to_num(found, nan=99, posinf=99)
    if not figures:
        return None
    figures["all"] = np.concatenate(list(figures.values()), axis=1)
    rows = {
        kind: [*np.quantile(r_hat, [0.5, 0.95]), *np.quantile(ess, [0.5, 0.05])]
        for kind, (r_hat, ess) in figures.items()
    }
    return pd.DataFrame(rows, index=["r_hat", "r_hat_worst", "ess", "ess_worst"]).T
