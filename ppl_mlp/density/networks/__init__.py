"""The programs of an `MLP` and of a `Network`, whose weights are known."""
