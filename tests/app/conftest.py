"""Keeps the developer's own key and settings out of the tests."""

import os

import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("WARPTAPE_") or name in ("POLYGON_API_KEY", "MASSIVE_API_KEY"):
            monkeypatch.delenv(name)
