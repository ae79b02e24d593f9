"""The model: weights, component families, covariance structures and priors."""
