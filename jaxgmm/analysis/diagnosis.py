class ConvergenceWarning(UserWarning):
    """A result was returned, but it may not be what a longer or better run would give."""
