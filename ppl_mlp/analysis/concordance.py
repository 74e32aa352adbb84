"""Until its last caller imports from `scores`."""

from ppl_mlp.analysis.scores import concordance as concordance
