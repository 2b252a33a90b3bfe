"""The feature language: expressions are parsed into one graph of a few primitives."""
