"""Runs the `warptape` command as a user would."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "warptape"]


def warptape(*arguments, status=0, cwd=None, **variables):
    """Run to the end, and check the exit status and that no traceback was shown."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=os.environ | variables
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result
