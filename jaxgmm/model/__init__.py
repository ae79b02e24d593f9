"""The mixture model: data, parameters, prior, statistics and the pass over the rows."""
