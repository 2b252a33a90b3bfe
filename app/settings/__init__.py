"""Configuration: flags override `WARPTAPE_*` variables, which override the TOML file."""

from warptape.settings.layers import load_settings
from warptape.settings.root import Settings

__all__ = ["Settings", "load_settings"]
