"""Soak tests: the real service under a planned load, timed and accounted for from outside."""
