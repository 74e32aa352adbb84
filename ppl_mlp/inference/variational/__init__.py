"""The ELBO, its optimisers, and what the mean-field methods share."""
