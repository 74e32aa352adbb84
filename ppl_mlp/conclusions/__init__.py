"""What a fit says of its inputs: effects, coefficients, importance and suggestions."""
