"""How a user's columns, targets and row options become a model's numbers."""
