"""From settings to the parts of a run: its device, engine, source and sinks."""
