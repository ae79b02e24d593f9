"""The algorithms, as pure functions."""
