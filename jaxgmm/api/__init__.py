"""The public calls: they check options, run an algorithm, and wrap its result."""
