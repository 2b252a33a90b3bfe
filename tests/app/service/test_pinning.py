import _thread
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.service import wait_until
from warptape.kernels.errors import WarptapeError
from warptape.service.pinning import check_cores, pinned

USUAL = os.sched_getaffinity(0)
CORE = max(USUAL)


def test_threads_that_start_later_do_not_keep_the_pinning(monkeypatch):
    monkeypatch.setattr("warptape.service.pinning.SWEEP_SECONDS", 0.05)
    started, is_over = queue.Queue(), threading.Event()
    with pinned([CORE]), ThreadPoolExecutor() as pool:
        assert pool.submit(os.sched_getaffinity, 0).result() == USUAL
        # As a library's C code starts one, unknown to `threading`.
        _thread.start_new_thread(lambda: (started.put(threading.get_native_id()), is_over.wait()), ())
        foreign = started.get()
        wait_until(lambda: os.sched_getaffinity(foreign) == USUAL)
        is_over.set()
        assert os.sched_getaffinity(0) == {CORE}
    assert os.sched_getaffinity(0) == USUAL


def test_a_core_that_cannot_be_had_is_named():
    with pytest.raises(WarptapeError, match=f"feed.cores: core 60000 is not available; .* on {min(USUAL)}"):
        check_cores([CORE, 60_000])
    assert os.sched_getaffinity(0) == USUAL
