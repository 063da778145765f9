"""The package runs outside the checkout, installed from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from kernels import Kernel

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed(tmp_path, package):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "dist", "__pycache__"))
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    python = tmp_path / "env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    # Lends the dependencies. A `.pth` file in that folder, which is what points at the checkout, is not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source / "ipy_torchenv")

    assert (packages / "ipy_torchenv" / "py.typed").exists()
    with Kernel(python) as kernel:
        kernel.ok("%load_ext ipy_torchenv\nimport ipy_torchenv, torch\n%torch_device cpu\n%nograd")
        assert Path(kernel.value("ipy_torchenv.__file__")).is_relative_to(packages)
        kernel.run("torch.nn.Linear(1, 1)(torch.ones(1)).backward()")
        assert kernel.report()["findings"][0]["rule"] == "grad-mode-off"
