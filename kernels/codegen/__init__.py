"""What the generators of code share: the CPU's loops, the GPU's tasks, and a sweep's stages."""
