"""Rings with names of their own, and their rows as dicts."""

import secrets
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from support.rows import as_dicts, make_schema
from warptape.stream.rows import Rows


@contextmanager
def ring_name():
    name = f"test-{secrets.token_hex(6)}"
    try:
        yield name
    finally:
        for path in Path("/dev/shm").glob(f"warptape.{name}*"):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def dicts_of(batches, on_bars=False):
    rows = []
    for batch in batches:
        schema = make_schema(batch.columns, on_bars=on_bars)
        rows += as_dicts(Rows(schema, SimpleNamespace(names=batch.names), batch.header, batch.values))
        assert batch.is_intact()
    return rows
