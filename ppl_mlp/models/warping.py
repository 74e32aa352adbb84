"""The warp has moved to `likelihoods.warped`."""

from ppl_mlp.models.likelihoods.warped import standard_nodes as standard_nodes
