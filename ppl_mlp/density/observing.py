"""Applying rows' weights, trials and censoring to any Pyro model's observed site."""

from typing import Any

from pyro.poutine.messenger import Messenger

from ppl_mlp.density.functions.family import unwrapped
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.rows import Rows


class Observing(Messenger):
    """This Pyro handler censors and scales the site `name`, as the `batch` says."""

    def __init__(self, name: str, batch: Rows, likelihood: ObservationModel) -> None:
        super().__init__()
        self._name, self._batch, self._likelihood = name, batch, likelihood

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] != self._name:
            return
        row_dims, plain = len(msg["fn"].event_shape), unwrapped(msg["fn"])
        if (own := self._likelihood.for_rows(plain, self._batch, row_dims)) is not plain:
            msg["fn"] = own.to_event(row_dims - len(own.event_shape))
        msg["fn"] = self._likelihood.censored(msg["fn"], self._batch.censored)
        if (weight := self._batch.weight) is not None:
            spare = len(msg["fn"].batch_shape) - 1
            msg["scale"] = msg["scale"] * weight[(..., *[None] * spare)]
