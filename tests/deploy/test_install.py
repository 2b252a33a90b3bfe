"""Installs in clean environments outside the checkout. They download packages, so only CI runs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.broker import free_ports
from support.command import get_json, wait_until
from support.image import CONSTRAINTS, DOWNLOADS, ROOT, pins, stage

pytestmark = [pytest.mark.slow, DOWNLOADS]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install_with_uv(folder, *arguments):
    run("uv", "venv", "--quiet", "--python", sys.executable, folder / "venv", cwd=folder)
    run("uv", "pip", "install", "--quiet", "--python", folder / "venv", *arguments, cwd=folder)


def from_wheel(folder):
    run("uv", "build", "--quiet", "--out-dir", folder, ROOT, cwd=folder)  # by way of the source archive
    install_with_uv(folder, next(folder.glob("*.whl")))


def from_git_url(folder):
    install_with_uv(folder, f"warptape @ git+{ROOT.as_uri()}")


def by_the_images_steps(folder):
    (source := folder / "source").mkdir()
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for kind, text in stage("build"):
        if kind == "COPY":
            *names, target = text.split()
            for name in names:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
        elif kind == "RUN":
            run("sh", "-c", text.replace("/opt/warptape", str(folder / "venv")), cwd=source, env=variables)
    shutil.rmtree(source)


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


def test_the_images_steps_install_every_file(tmp_path):
    by_the_images_steps(tmp_path)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/warptape")
    assert Path("py.typed") in files_in(package)
    for folder in ("app", "configs", "connectors", "kernels", "research", "stream"):
        assert files_in(ROOT / folder) <= files_in(package if folder == "app" else package / folder)
    assert "demo" in run(tmp_path / "venv/bin/warptape", "--help", cwd=tmp_path)
    installed = pins(run(tmp_path / "venv/bin/pip", "freeze", "--exclude", "warptape"))
    assert installed <= pins(CONSTRAINTS.read_text())


def test_jupyterlab_starts_with_the_images_command_and_asks_for_a_token(tmp_path):
    steps, (port,) = dict(stage("notebook")), free_ports(1)
    assert "jupyterlab" in steps["RUN"].split()
    install_with_uv(tmp_path, "--constraint", CONSTRAINTS, "jupyterlab")
    command = [word.replace("0.0.0.0", "127.0.0.1") for word in json.loads(steps["CMD"])]
    command += [f"--port={port}", "--allow-root"]  # CI may be root, which the image is not
    variables = {"HOME": tmp_path, "PATH": f"{tmp_path}/venv/bin", "JUPYTER_TOKEN": "s3cret"}
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as lab:
        try:
            wait_until(lambda: lab.poll() or get_json(f"http://127.0.0.1:{port}/api"))
            assert get_json(f"http://127.0.0.1:{port}/api/kernelspecs?token=s3cret")["default"] == "python3"
            assert get_json(f"http://127.0.0.1:{port}/api/kernelspecs") is None
        finally:
            lab.terminate()


@pytest.mark.parametrize("install", [from_wheel, from_git_url])
def test_the_demo_and_a_replay_work_once_installed(tmp_path, install):
    install(tmp_path)
    command = tmp_path / "venv/bin/warptape"
    address = f"127.0.0.1:{free_ports(1)[0]}"
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([command, "demo", "--seconds", "0", "--http", address], **options) as demo:
        try:
            wait_until(lambda: demo.poll() or (get_json(f"http://{address}/features/SPY") or {}).get("score"))
        finally:
            demo.terminate()
            summary, messages = demo.communicate()
    assert demo.returncode == 0 and "score" in summary, messages
    assert messages.count("using the CPU: CuPy is not installed") == 1
    (tmp_path / "AAA.csv").write_text("timestamp,price,size\n1773151200,10,100\n1773151201,12,100\n")
    rows = run(command, "replay", "AAA.csv", "-c", "stocks", "--out", "-", cwd=tmp_path).splitlines()
    assert [json.loads(row)["session_vwap"] for row in rows] == [10, 11]
