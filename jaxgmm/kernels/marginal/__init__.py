"""Moves of the parameters with the labels summed out."""
