"""The work behind the commands and the Python API, apart from the live service and the soak."""
