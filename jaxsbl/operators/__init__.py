"""Fits and posteriors for a dictionary that is known only by its products."""
