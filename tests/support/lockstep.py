"""An event loop with a fake clock, which takes turns with the compute thread in an order drawn from a seed.

Only one of the two ever runs, so the real pipeline does exactly the same thing for the same seed.
"""

import asyncio
import random
import selectors
import threading
from collections import deque

from warptape.stream import compute

START_NS = 1_773_151_200 * 10**9


class Lockstep(asyncio.SelectorEventLoop):
    def __init__(self, seed, monkeypatch):
        super().__init__(_Selector(self))
        self.random = random.Random(seed)
        self.now_s = 0.0
        self._threads = {}  # each compute thread that is waiting for a turn, with what it waits for
        self._turn_ended = threading.Semaphore(0)
        loop, start, run = self, threading.Thread.start, _RUN

        def start_and_wait(thread):
            start(thread)
            loop._turn_ended.acquire()

        def run_in_turns(thread):
            loop.pause()
            try:
                run(thread)
            finally:
                loop._turn_ended.release()

        def join(thread, timeout=None):
            while thread in loop._threads:
                loop._give_turn(thread)

        monkeypatch.setattr(compute, "SimpleQueue", lambda: _Queue(self))
        monkeypatch.setattr(compute.Compute, "start", start_and_wait)
        monkeypatch.setattr(compute.Compute, "run", run_in_turns)
        monkeypatch.setattr(compute.Compute, "join", join)

    def play(self, coroutine):
        with asyncio.Runner(loop_factory=lambda: self) as runner:
            return runner.run(coroutine)

    def time(self):
        return self.now_s

    def time_ns(self):
        return START_NS + round(self.now_s * 1e9)

    def run_in_executor(self, executor, function, *args):
        async def later():
            await asyncio.sleep(self.random.random() / 100)
            return function(*args)

        return self.create_task(later())

    def pause(self, seconds=0.0, until=lambda: True):
        """Compute thread: let the loop run, for at least this long and until the condition holds."""
        turn = threading.Semaphore(0)
        self._threads[threading.current_thread()] = (self.now_s + seconds, until, turn)
        self._turn_ended.release()
        turn.acquire()

    def _give_turn(self, thread):
        self._threads.pop(thread)[2].release()
        self._turn_ended.acquire()

    def pass_time(self, timeout_s):
        ready = [(wake_s, thread) for thread, (wake_s, until, _) in self._threads.items() if until()]
        assert ready or timeout_s is not None, "deadlock: nothing is ready, and no timer is set"
        wake_s, thread = min(ready, key=lambda pair: pair[0], default=(float("inf"), None))
        if timeout_s is not None and wake_s > self.now_s + timeout_s:
            self.now_s += timeout_s
        elif timeout_s != 0 or self.random.random() < 0.5:
            self.now_s = max(self.now_s, wake_s)
            self._give_turn(thread)


_RUN = compute.Compute.run


class _Selector(selectors.SelectSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        self._loop.pass_time(timeout)
        return super().select(0)


class _Queue(deque):
    def __init__(self, loop):
        self._loop = loop

    put = deque.append

    def empty(self):
        return not self

    def get(self):
        self._loop.pause(until=lambda: bool(self))
        return self.popleft()
