"""Ray's defaults contact outside hosts, so it only ever runs in a network namespace with no way out."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The PID namespace ends every process with the run, however the run ends.
_OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def unshare(*flags):
    """The start of a command that runs the rest in new namespaces, with nothing but loopback."""
    return ["unshare", *flags, "--net", *_OWN_PROCESSES, *_WITH_LOOPBACK]


@functools.cache
def _launcher():
    """A command from `unshare` that works here, or else the reason why none does."""
    for flags in ((), ("--map-root-user",)):
        try:
            trial = subprocess.run([*unshare(*flags), "true"], capture_output=True, text=True, check=False)
        except OSError as error:
            return str(error)
        if trial.returncode == 0:
            return unshare(*flags)
    return trial.stderr.strip()


def run_pytest(*arguments, **variables):
    """Run pytest in a namespace, and require that it passes. Returns its output."""
    launcher = _launcher()
    if isinstance(launcher, str):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"Ray needs a network namespace, and none can be made (it takes unshare and ip): {launcher}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "RAY_"))}
    # Ray keeps files in the home folder, and its sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        options = ["-q", "-p", "no:cacheprovider", f"--basetemp={home}/tests"]
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        own["RAY_worker_niceness"] = "0"  # Or tests that run beside these would starve Ray's workers.
        run = subprocess.run(
            [*launcher, sys.executable, "-m", "pytest", *options, *arguments],
            cwd=ROOT,
            env={**inherited, **own, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
    assert run.returncode == 0, run.stdout[-20_000:]
    return run.stdout


def refuse_to_run_outside():
    """For the modules that start Ray, in case one is named to pytest by hand."""
    # Routes, not devices: the kernel may put idle tunnel devices in every namespace.
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    routes += [line for line in _ipv6_routes() if line.split()[-1] != "lo"]
    if routes:
        raise RuntimeError("This starts Ray, and must run in a network namespace. Run tests/ray/test_clusters.py.")


def _ipv6_routes():
    path = Path("/proc/net/ipv6_route")
    return path.read_text().splitlines() if path.exists() else []
