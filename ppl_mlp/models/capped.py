"""`capped_mean` has become a method of the likelihood."""

from ppl_mlp.models.observation import ObservationModel

capped_mean = ObservationModel.capped_mean
