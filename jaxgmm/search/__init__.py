"""One finder of optima, and one policy that holds every budget."""
