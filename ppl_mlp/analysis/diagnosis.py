"""Whether to trust a fit, judged in function space."""

import textwrap
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_mlp._internal.pages import fragment
from ppl_mlp.analysis import arviz_compat, findings
from ppl_mlp.analysis.findings import Finding, Verdict
from ppl_mlp.analysis.health import Health, bullet, training_health
from ppl_mlp.analysis.probes import AWAY, Probes, probe
from ppl_mlp.data.targets import is_pseudo
from ppl_mlp.inference.method import BuiltIn, Method, Remedies
from ppl_mlp.inference.results import Draws
from ppl_mlp.prediction.state import FitState

HEADLINES: dict[Verdict, str] = {
    "good": "No fault found: the chains agree at the data, and the residuals look like noise.",
    "unchecked": "No fault found, but this method's uncertainty is untested: run check().",
    "rough": "Predictions are usable, but their uncertainty is rough.",
    "unreliable": "Do not trust this fit.",
}

_FEWEST_DRAWS = 8


class FitWarning(UserWarning):
    """A fit's predictions are usable, but its uncertainty is rough."""


class UnreliableFitWarning(FitWarning):
    """A fit should not be trusted."""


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
        table: Those four figures for each kind of quantity.
        divergences: Diverging trajectories after warm-up; for MCLMC, steps undone.
        depth_saturation: The share of NUTS's trajectories that were cut short.
        goal_reached: Whether the figures asked for through `Until` were met in time.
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
    _health: Health | FitState | None = field(default=None, repr=False)

    @cached_property
    def health(self) -> Health | None:
        """The state of an `MLP`'s layers and curvature. It is measured when first asked for."""
        return training_health(self._health) if isinstance(self._health, FitState) else self._health

    def adding(self, *more: Finding) -> Self:
        """Return this diagnosis with `more` findings, and the gravest of the verdicts."""
        verdicts = [self.verdict, *(finding.verdict for finding in more)]
        texts = (*self.findings, *(finding.text for finding in more))
        return replace(self, verdict=max(verdicts, key=list(HEADLINES).index), findings=texts)

    def _mixing_cells(self) -> pd.DataFrame | None:
        if self.table is None:
            return None
        cells = {
            name: column.map(("{:.0f}" if "ess" in str(name) else "{:.2f}").format)
            for name, column in self.table.items()
        }
        return pd.DataFrame(cells)

    def _remarks(self) -> list[str]:
        lines = ["R-hat and ESS: not applicable."] if self.table is None else []
        if self.divergences is not None:
            lines.append(f"Divergences: {self.divergences}")
        if self.depth_saturation is not None:
            lines.append(f"Trajectories at the depth limit: {self.depth_saturation:.0%}")
        return [*lines, *self.notes]

    def __repr__(self) -> str:
        lines = [HEADLINES[self.verdict], *(bullet(text) for text in self.findings), ""]
        if (cells := self._mixing_cells()) is not None:
            lines.append(cells.to_string())
        lines += [textwrap.fill(remark, 96) for remark in self._remarks()]
        if self.health is not None:
            lines += ["", repr(self.health)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = self.findings, self._mixing_cells(), self._remarks(), self.health
        return fragment("diagnosis", HEADLINES[self.verdict], *parts)


def diagnose(state: FitState, method: Method | None = None) -> Diagnosis:
    """Run every check that applies. The remedies name the options of `method`."""
    approximation, probes = state.approximation, probe(state)
    remedies = method.remedies if isinstance(method, BuiltIn) else Remedies()
    stats = approximation.stats if isinstance(approximation, Draws) else {}
    chains = approximation.kind == "chains"
    table = _mixing(probes) if chains else None
    figures: Any = {} if table is None else table.T["all"].to_dict()
    found = [Finding("unreliable", problem) for problem in approximation.problems]
    if approximation.kind != "prior":
        found += findings.check_predictions(probes)
        found += findings.check_residuals(state) if probes.finite else ()
    if chains:
        found += findings.check_stuck(probes)
        found += findings.check_mixing(state, probes, figures, remedies)
        found += findings.check_signal(state, probes)
    if table is not None and AWAY in table.index:
        found += findings.check_extrapolation(table["r_hat"][AWAY])
    found += findings.check_divergences(stats, remedies)
    found.sort(key=lambda finding: finding.verdict != "unreliable")
    diverging = stats.get("steps_undone", stats.get("diverging"))
    saturated = stats.get("reached_max_treedepth")
    notes = (*(each.text for each in found if each.verdict == "good"), *approximation.notes)
    tempering = {"KL weight": approximation.kl_weight, "temperature": approximation.temperature}
    for name, value in tempering.items():
        if value != 1:
            notes += (f"The {name} is {value:g}, so this posterior is tempered.",)
    if is_pseudo(state.encoding.targets):
        notes += ("The hinge is a pseudo-likelihood: its scores are not probabilities.",)
    return Diagnosis(
        verdict="good" if chains else "unchecked",
        findings=(),
        notes=notes,
        table=table,
        divergences=None if diverging is None else int(diverging.sum()),
        depth_saturation=None if saturated is None else float(saturated.float().mean()),
        _health=state,
        **figures,
    ).adding(*(finding for finding in found if finding.verdict != "good"))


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
