"""Tools that check the deployment files without a Docker engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.image import ROOT

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warptape/test-deploy/bin"


@pytest.fixture(scope="session")
def tool():
    def find(name):
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        return shutil.which(name, path=TOOLS) or refuse(f"needs {name}: run .ci/install-tools")

    return find


@pytest.fixture
def compose(tool, tmp_path):
    """The services as Compose resolves them, with `env` as the .env file and never the developer's own."""

    def resolve(*files, env=None):
        if env is not None:
            (tmp_path / ".env").write_text(env)
        command = [tool("docker-compose"), "--profile", "*"]
        for name in ("docker-compose.yml", *files):
            command += ["-f", shutil.copy(ROOT / name, tmp_path)]
        resolved = subprocess.check_output([*command, "config", "--format", "json"], env={"HOME": tmp_path})
        return json.loads(resolved)["services"]

    return resolve
