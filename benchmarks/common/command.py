"""Runs the `warptape` command, and measures its process."""

import subprocess
import sys
import time
from typing import NamedTuple

# The process reports on itself, as a child's `ru_maxrss` starts from its parent's.
_PROGRAM = """
import atexit, pathlib, re, time
from warptape.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_bytes: int


def run_measured(*arguments: object) -> Usage:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _PROGRAM, *map(str, arguments)])
    cpu_s, peak_kib = output.split()
    return Usage(time.perf_counter() - start, float(cpu_s), int(peak_kib) * 1024)
