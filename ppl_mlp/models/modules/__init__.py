"""A torch module as a function of its inferred parameters."""
