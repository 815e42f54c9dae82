"""Starts a pipeline on a runner and waits for it to finish."""
