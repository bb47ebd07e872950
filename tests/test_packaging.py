import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder


@pytest.mark.parametrize("compiled", [True, False])
def test_the_wheel_runs_the_main_job_outside_the_checkout(compiled, tmp_path, request, monkeypatch):
    if compiled:
        request.getfixturevalue("compiler")
    else:
        monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "envkit" / "py.typed").exists()
    assert wheel.endswith("-any.whl") != compiled
    code = (
        "import envkit.atari.kernel, envkit.cli; print(envkit.__file__);"
        "print('kernel:', envkit.atari.kernel.installed_kernel() is not None);"
        "raise SystemExit(envkit.cli.main('run Breakout -n 2 --steps 100'.split()))"
    )
    variables = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(str(site)) and "steps/s" in result.stdout
    if platform.machine() == "x86_64":
        assert f"kernel: {compiled}" in result.stdout
