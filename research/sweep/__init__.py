"""Sweeps: every parameter set of a strategy, each reduced to a few figures as it runs."""
