"""The parts of a compiled JSON reader that belong to no vendor."""
