"""Turns the HTTP server on or off."""

from contextlib import AbstractAsyncContextManager, nullcontext

from warptape.monitor.monitor import Monitor
from warptape.settings.root import HTTP_OFF


def serving(monitor: Monitor) -> AbstractAsyncContextManager[object]:
    """Answer HTTP requests for the length of an `async with`, unless the settings turn that off."""
    if monitor.settings.http == HTTP_OFF:
        return nullcontext()
    from warptape.monitor.server import serve  # aiohttp is slow to import

    return serve(monitor)
