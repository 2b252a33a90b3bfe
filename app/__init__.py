"""Market ticks to features and model scores: the same numbers live, in replay and in research."""
