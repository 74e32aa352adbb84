"""Applying rows' weights and censoring to any Pyro model's observed site."""

from typing import Any

from pyro.poutine.messenger import Messenger

from ppl_mlp.data.batch import Batch
from ppl_mlp.models.censoring import Censored
from ppl_mlp.models.observation import ObservationModel


class Observing(Messenger):
    """This Pyro handler censors and scales the site `name`, as the `batch` says."""

    def __init__(self, name: str, batch: Batch, likelihood: ObservationModel) -> None:
        super().__init__()
        self._name, self._batch, self._likelihood = name, batch, likelihood

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] != self._name:
            return
        if (censored := self._batch.censored) is not None:
            msg["fn"] = Censored(msg["fn"], censored, self._likelihood.log_tail)
        if (weight := self._batch.weight) is not None:
            spare = len(msg["fn"].batch_shape) - 1
            msg["scale"] = msg["scale"] * weight[(..., *[None] * spare)]
