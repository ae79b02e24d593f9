"""A whole fit, a whole sampling run, and the evidence; for one table or many."""
