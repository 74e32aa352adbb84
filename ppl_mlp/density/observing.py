"""Applying rows' weights, trials and censoring to any Pyro model's observed site."""

from typing import Any

from pyro.poutine.messenger import Messenger

from ppl_mlp.data.batch import Batch
from ppl_mlp.density.family import unwrapped
from ppl_mlp.models.censoring import Censored
from ppl_mlp.models.dispersion import for_rows
from ppl_mlp.models.observation import ObservationModel


class Observing(Messenger):
    """This Pyro handler censors and scales the site `name`, as the `batch` says."""

    def __init__(self, name: str, batch: Batch, likelihood: ObservationModel) -> None:
        super().__init__()
        self._name, self._batch, self._likelihood = name, batch, likelihood

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] != self._name:
            return
        if self._batch.trials is not None or self._batch.precision is not None:
            row_dims = len(msg["fn"].event_shape)
            own = for_rows(unwrapped(msg["fn"]), self._batch, row_dims)
            msg["fn"] = own.to_event(row_dims - len(own.event_shape))
        if (censored := self._batch.censored) is not None:
            msg["fn"] = Censored(msg["fn"], censored, self._likelihood.log_tail)
        if (weight := self._batch.weight) is not None:
            spare = len(msg["fn"].batch_shape) - 1
            msg["scale"] = msg["scale"] * weight[(..., *[None] * spare)]
