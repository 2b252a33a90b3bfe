"""Record layouts, the feature compiler, order books and LSTMs, for the CPU and the GPU. No I/O."""
