"""Each module times one case beside its peers: `uv run python -m benchmarks.NAME`."""
