"""Tools that stand beside the service: the demo, the doctor, the profiler, the simulator and the soak."""
