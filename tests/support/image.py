"""Reads the Dockerfile, so that its steps can be run outside an image."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from support.command import wait_until

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ROOT / "deploy/constraints.txt"
DOWNLOADS = pytest.mark.skipif(not os.environ.get("CI"), reason="downloads packages: set CI=true to run it")


def pins(text):
    """The (name, version) of each line."""
    lines = (line.split("==") for line in text.splitlines() if not line.startswith("#"))
    return {(canonicalize_name(name), version) for name, version in lines}


def stage(name):
    """The (instruction, argument) pairs of one stage."""
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    steps, current = [], None
    for instruction, argument in (line.split(None, 1) for line in lines if line[:1].isupper()):
        if instruction == "FROM":
            current = argument.split()[-1]
        elif current == name:
            steps.append((instruction, argument))
    return steps


@contextmanager
def container(service, folder, port, broker):
    """The service's own command and variables, with only its paths and addresses changed for ours."""
    steps = stage("service")
    variables = dict(
        word.split("=", 1) for kind, text in steps if kind == "ENV" for word in shlex.split(text)
    )
    variables |= service["environment"]
    ours = {
        "0.0.0.0:8750": f"127.0.0.1:{port}",
        "kafka:19092": broker,
        "/var/lib/warptape": f"{folder}/state",
    }
    variables = {name: ours.get(value, value) for name, value in variables.items()}
    variables |= {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    source, target = dict(steps)["COPY"].split()
    command = [str(ROOT / source) if word == target else word for word in json.loads(dict(steps)["CMD"])]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=variables, cwd=ROOT, stdout=log, stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or passes_health_check(port))
        assert process.poll() is None, (folder / "log").read_text()
        yield process
    finally:
        process.kill()
        process.wait()


def passes_health_check(port):
    _, *arguments = json.loads(
        dict(stage("service"))["HEALTHCHECK"].partition(" CMD ")[2].replace("8750", str(port))
    )
    return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0
