"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

from numpy.typing import NDArray

from ppl_mlp.analysis import export
from ppl_mlp.analysis.diagnosis import Diagnosis
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Linearized
from ppl_mlp.prediction import Prediction
from ppl_mlp.record import Record
from ppl_mlp.target.program import Model


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """An approximate posterior, whichever method found it.

    Attributes:
        model: The resolved `MLP`, or the user's function.
        method: The method's settings.
        gradient_path: ``"fused"`` or ``"pyro"``.
        gradient_evaluations: Summed over chains.
        seconds: The time that inference took, compilation left out.
    """

    model: Model
    method: Method
    gradient_path: str
    gradient_evaluations: int
    seconds: float
    _record: Record = field(repr=False)
    _diagnosis: Diagnosis = field(repr=False)

    def predict(self, X: Any) -> Prediction:
        """The predictive distribution of the rows `X`, in the units of the training data."""
        return self._record.predict(X)

    def diagnose(self) -> Diagnosis:
        """Whether to trust this fit, and why. Print it."""
        return self._diagnosis

    @cached_property
    def draws(self) -> Mapping[str, NDArray[Any]]:
        """Each site's values as ``(chain, draw, ...)``, for the standardised data if it was."""
        draws = export.named_draws(self._record)
        for values in draws.values():
            values.flags.writeable = False
        return MappingProxyType(draws)

    @property
    def log_evidence(self) -> float | None:
        """Laplace's estimate of the log marginal likelihood; None for other methods.

        It is in the user's units. Learned scales are held, and their prior density is included.
        """
        record = self._record
        if not isinstance(record.approximation, Linearized):
            return None
        units = len(record.x) * record.encoding.targets.log_jacobian
        return record.approximation.log_evidence + units

    def to_arviz(self) -> Any:
        """An `InferenceData` under ArviZ 0.23, and a `DataTree` under 1.x.

        Its posterior holds the sites and ``prediction``, the function at the training rows.
        """
        attrs = {
            "inference_library": "ppl_mlp",
            "method": repr(self.method),
            "kind": self._record.approximation.kind,
            "verdict": self._diagnosis.verdict,
        }
        return export.to_arviz(self._record, attrs)

    def __repr__(self) -> str:
        return (
            f"<Posterior by {type(self.method).__name__}: {self._record.draws} draws of "
            f"{self._record.program.dim} parameters, {self.seconds:.1f} s on the "
            f"{self.gradient_path} path, {self._diagnosis.verdict}>"
        )
