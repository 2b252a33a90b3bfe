"""Recordings and tables, read as one stream of events in time order."""

from warptape.connectors.files.replay import FileReplay, open_files

__all__ = ["FileReplay", "open_files"]
