"""What the library has found out about a fit. A finding is data until it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import DataWarning, FitWarning, warn
from ppl_mlp.findings.catalogue import CATALOGUE, Affects, Scope, in_words

Verdict = Literal["good", "unchecked", "rough", "unreliable"]
Severity = Literal["note", "rough", "unreliable"]


@dataclass(frozen=True)
class Finding:
    """One fault or note. Code reads its attributes, and only a reader gets its `text`.

    Attributes:
        code: Its key in the catalogue, which names the likeliest cause.
        severity: The verdict that it gives a fit. A note leaves the verdict alone.
        figures: What was measured: numbers, names and tuples of them. They are saved with the fit.
    """

    code: str
    severity: Severity
    figures: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.code not in CATALOGUE:
            raise ValueError(unknown("finding", self.code, CATALOGUE))

    @classmethod
    def note(cls, code: str, **figures: Any) -> Self:
        return cls(code, "note", figures)

    @classmethod
    def fault(cls, code: str, *, grave: Any = False, **figures: Any) -> Self:
        """Return a finding that makes a fit rough or, if it is `grave`, unreliable."""
        return cls(code, "unreliable" if grave else "rough", figures)

    @property
    def is_grave(self) -> bool:
        return self.severity == "unreliable"

    @property
    def scope(self) -> Scope:
        return CATALOGUE[self.code].scope

    @property
    def affects(self) -> Affects:
        return CATALOGUE[self.code].affects

    @property
    def text(self) -> str:
        return in_words(self.code, self.figures)


def show(*findings: Finding) -> None:
    """Raise findings that are no part of a diagnosis as warnings, at the user's call."""
    for each in findings:
        warn(each.text, DataWarning if each.scope == "data" else FitWarning)
