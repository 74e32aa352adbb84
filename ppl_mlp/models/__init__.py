"""The Pyro model: its settings, layers, priors and likelihoods."""
