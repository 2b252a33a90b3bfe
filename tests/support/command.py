"""Runs the `warptape` command as a user would."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "warptape"]
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def warptape(*arguments, status=0, cwd=None, **variables):
    """Run to the end, and check the exit status and that no traceback was shown."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=os.environ | variables
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result


@contextmanager
def running(*arguments, cwd=None, stderr=None, **variables):
    """The command as a process, with its stdout in a pipe. It is killed at the end, if it still runs."""
    command = [*COMMAND, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": stderr, "cwd": cwd, "env": os.environ | variables}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def get_json(url):
    """None until the server answers."""
    try:
        with _OPENER.open(url, timeout=30) as reply:
            return json.load(reply)
    except urllib.error.URLError:
        return None


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return result
