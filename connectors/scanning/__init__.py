"""Compiled readers of JSON text."""
