"""Rows as Arrow and as JSON, with no Python object per row."""
