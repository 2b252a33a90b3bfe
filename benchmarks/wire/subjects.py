"""The processes that are timed, each with a feed and a folder of its own."""

import json
import os
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.wire import PATIENCE_S, SPINS, Failure
from benchmarks.wire.cases import Case
from benchmarks.wire.feed import Feed
from benchmarks.wire.readers import Lines, Ring
from benchmarks.wire.tape import events_per_frame
from support.broker import free_ports
from warptape.connectors.shared_memory.address import Address

FLOOR, LOOP, WARPTAPE = "floor", "Python loop", "warptape"
_START_S_MAX = 600  # cold caches
_VARIABLES = {
    "POLYGON_API_KEY": "made-up-and-as-long-as-a-real-key",  # a short one is not looked for in frames
    "WARPTAPE_FEED__HANDSHAKE": "1h",  # it may be started long before its turn
    "no_proxy": "127.0.0.1",
}


class Subject:
    def __init__(self, kind: str, case: Case, certificate: Path | None, more_options: list[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="wire-"))
        self.feed = Feed(certificate)
        self._ring = (
            Address(f"wire-{secrets.token_hex(4)}") if kind == WARPTAPE and not case.is_job_f else None
        )
        if kind == WARPTAPE:
            words = ["warptape", "run", *self._options(case), *more_options]
        elif kind == LOOP:
            words = ["benchmarks.peers.wire_loop", self.feed.url]
        else:
            words = ["benchmarks.peers.wire_floor", self.feed.url, events_per_frame(case.load), int(SPINS)]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *map(str, words)],
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=Path(__file__).parents[2],
                env=os.environ | _VARIABLES | ({"SSL_CERT_FILE": str(certificate)} if certificate else {}),
            )

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text()

    def wait_until_started(self) -> bool:
        """Until it has connected, which is after all its compiling; False if it never does."""
        deadline_s = time.monotonic() + _START_S_MAX
        while self._process.poll() is None and time.monotonic() < deadline_s:
            if select.select([self.feed.listener], [], [], 0.05)[0]:
                return True
        return False

    def open_rows(self, total: int) -> Lines | Ring:
        return Ring(self._ring.name) if self._ring else Lines(self._process.stdout.fileno(), total)

    def report(self) -> dict:
        """Stops the service."""
        self._process.terminate()
        self.feed.close()
        if status := self._process.wait(PATIENCE_S):
            raise Failure(f"it ended with status {status}")
        return json.loads((self._folder / "report.json").read_text())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self.feed.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._ring:
            self._ring.path.unlink(missing_ok=True)

    def _options(self, case: Case) -> list[object]:
        return [
            *case.options(self._folder),
            *("--url", self.feed.url, "--subscribe", "T.*,Q.*", "--device", case.device),
            *("--state", self._folder / "state", "--report", self._folder / "report.json"),
            *("--out", self._ring or "-"),
            *("--http", f"127.0.0.1:{free_ports(1)[0]}" if case.has_page else "off"),
        ]
