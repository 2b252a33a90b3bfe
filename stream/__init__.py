"""From ordered events to rows: rings, the clock, the engine, checkpoints and latency."""
