"""A stop signal during the first compile, which nothing can interrupt and which takes many seconds."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_PATIENCE_S = 0.25


def leave_if_compiling(status: int, has_not_begun: Callable[[], bool]) -> None:
    """Give an orderly stop a moment. Then end the process, if it is still compiling and has made nothing."""

    def watch() -> None:
        from warptape.kernels.native.compiling import is_compiling

        while True:
            time.sleep(_PATIENCE_S)
            if not has_not_begun():
                return
            if is_compiling():
                _leave(status)

    threading.Thread(target=watch, name="stop", daemon=True).start()


def heed_interrupts() -> None:
    """For commands that work on files. Numba would swallow an interrupt, or break at it."""

    def interrupt(number: int, _frame: object) -> None:
        lock = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
        if lock and lock.is_locked():  # by this thread
            _leave(128 + number)
        leave_if_compiling(128 + number, lambda: True)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


def _leave(status: int) -> None:
    log.info("stopped while compiling; the kernels that were finished are kept")
    atexit._run_exitfuncs()  # which remove scratch files
    os._exit(status)
