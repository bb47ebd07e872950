import os
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # auditwheel looks for patchelf.
    variables = {**os.environ, "PATH": path, **variables}
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def build(kind, source, folder, **variables):
    run("-c", f"from setuptools import build_meta; build_meta.build_{kind}({str(folder)!r})", cwd=source, **variables)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The source distribution, unpacked: what it lacks, the wheels below lack."""
    copy, folder = tmp_path_factory.mktemp("copy"), tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "envkit", copy / "envkit")  # With the checkout's own kernel, which must not get in.
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    with tarfile.open(build("sdist", copy, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.iterdir())


@pytest.mark.parametrize("compiled", [True, False])
def test_the_wheel_runs_the_main_job_outside_the_checkout(compiled, source, tmp_path, request):
    if compiled:
        request.getfixturevalue("compiler")
    without = {"ENVKIT_NO_KERNEL": "1"} if sys.platform == "win32" else {"CC": str(tmp_path / "no-compiler")}
    wheel = build("wheel", source, tmp_path / "built", **({} if compiled else without))
    assert wheel.name.endswith("-py3-none-any.whl") != compiled and ("-cp310-abi3-" in wheel.name) == compiled
    if compiled and sys.platform == "linux":
        run("-m", "auditwheel", "repair", "--wheel-dir", "repaired", wheel, cwd=tmp_path)
        (wheel,) = (tmp_path / "repaired").iterdir()
        assert "manylinux" in wheel.name or "musllinux" in wheel.name
    run("-m", "twine", "check", "--strict", wheel, cwd=tmp_path)
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "envkit" / "py.typed").exists()
    code = (
        "import envkit.atari.screens, envkit.cli; print(envkit.__file__);"
        "print('kernel:', envkit.atari.screens.installed_kernel() is not None);"
        "raise SystemExit(envkit.cli.main('run Breakout -n 2 --steps 100'.split()))"
    )
    result = run("-c", code, cwd=tmp_path, PYTHONPATH=str(site))
    assert result.stderr == ""
    assert result.stdout.startswith(str(site)) and "steps/s" in result.stdout
    if platform.machine() == "x86_64":
        assert f"kernel: {compiled}" in result.stdout


def test_a_plain_wheel_can_be_asked_for(source, tmp_path):
    wheel = build("wheel", source, tmp_path, ENVKIT_NO_KERNEL="1")
    assert wheel.name.endswith("-py3-none-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "_kernel" in name]
