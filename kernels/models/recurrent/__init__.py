"""LSTM inference: `scorer.open_scorer` is the way in."""
