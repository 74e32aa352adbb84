"""The programs of a user's Pyro code, of which all that is known comes from running it."""
