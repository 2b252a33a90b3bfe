"""Ctrl-C while a command on files compiles."""

import subprocess
import sys

import pytest

INTERRUPTED = """if True:
    import signal, threading, time, pathlib, numba.core.event, warptape.cli

    class Interrupter(numba.core.event.Listener):
        has_sent = False
        on_end = lambda *_: None

        def on_start(self, _):
            if not self.has_sent and any(pathlib.Path().glob(".*.part")):
                self.has_sent = True
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(60)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    numba.core.event.register("numba:compile", Interrupter())
    warptape.cli.main()
"""


@pytest.mark.slow
def test_it_ends_at_once_with_no_traceback_and_no_scratch_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "trades.csv").write_text("symbol,time,price,size\nA,1773151200,5,1\n")
    (tmp_path / "rows.parquet").write_text("earlier")
    arguments = ["dataset", "trades.csv", "-f", "p=price", "--device", "cpu", "--out", "rows.parquet"]
    command = [sys.executable, "-c", INTERRUPTED, *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 130 and "stopped while compiling" in result.stderr
    assert "Traceback" not in result.stderr and not list(tmp_path.glob(".*.part"))
    assert (tmp_path / "rows.parquet").read_text() == "earlier"
