"""The detailed backtest of a few sets, and its report."""
