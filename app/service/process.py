"""The service as a process: its signals and its HTTP server."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

from warptape.build import check_destinations
from warptape.monitor import Monitor, serving
from warptape.service.live import LiveRun
from warptape.service.role import AllInOne
from warptape.stopping import leave_if_compiling

_SECOND_INTERRUPT_AFTER_S = 1  # a terminal and a launcher may each pass on the same Ctrl-C

Run = Callable[[asyncio.Event, asyncio.Event], Awaitable[None]]
"""Another role's `LiveRun.run`."""


async def serve(
    monitor: Monitor, stop: asyncio.Event | None = None, run: Run | None = None, *, stands_by: bool = False
) -> None:
    """Run the service with the monitor's settings until `stop` is set, or SIGTERM or SIGINT comes."""
    check_destinations(monitor.settings)
    loop = asyncio.get_running_loop()
    stopping = stop or asyncio.Event()
    reread = asyncio.Event()

    def terminate() -> None:
        stopping.set()
        # The state folder is safe against a kill at any moment.
        leave_if_compiling(0, lambda: monitor.phase == "starting")

    def interrupt() -> None:
        terminate()
        loop.call_later(_SECOND_INTERRUPT_AFTER_S, signal.signal, signal.SIGINT, signal.SIG_DFL)

    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGHUP, reread.set)
    async with serving(monitor):
        await (run or LiveRun(monitor, AllInOne(monitor), stands_by=stands_by).run)(stopping, reread)
