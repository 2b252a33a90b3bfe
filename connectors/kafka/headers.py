"""The headers of every message."""

from typing import NamedTuple

SCHEMA_VERSION = "1"
"""Changes when a consumer of the last version could misread a message."""


class Headers(NamedTuple):
    """Each field is a header of that name, in UTF-8."""

    epoch: str
    output: str
    schema_version: str
    feature_set: str
    format: str
