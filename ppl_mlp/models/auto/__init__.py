"""What a model's ``"auto"`` options become, from its training rows."""
