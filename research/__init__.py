"""Training sets, parameter sweeps and backtests, on the compiler that the live service uses."""
