"""Recorded events through the pipeline: files, and the journal of a state folder."""
