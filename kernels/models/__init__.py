"""Models whose scores are columns."""
