"""A disk that is really full, as far as this process can tell."""

import resource
from contextlib import contextmanager


@contextmanager
def files_limited_to(size_bytes):
    """A write across the limit is cut short, and the next one fails. Python ignores the signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
