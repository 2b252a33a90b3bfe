"""Reads an ONNX graph by running it on symbols, so that it does not matter how an exporter spells it."""
