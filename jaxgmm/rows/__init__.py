"""The one pass over the rows, and a bound on its rounding."""
