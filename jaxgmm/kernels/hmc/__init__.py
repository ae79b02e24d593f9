"""HMC-within-Gibbs. Importing these modules loads NumPyro."""
