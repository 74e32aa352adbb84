"""Whether to trust a fit: its chains, its predictive checks, LOO and known truths."""
