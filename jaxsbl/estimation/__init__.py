"""Estimators: the fit with its derivative, the noise, pruning, the posterior, and beamformers."""
