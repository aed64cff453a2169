"""The model: checking, whitening and scaling a problem, its priors, and its evidence."""
