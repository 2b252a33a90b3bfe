"""The same jobs, as users write them with other tools."""
