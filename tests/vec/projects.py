"""Users' programs for tests: modules in a folder, and scripts that run in their own process."""

import importlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

PREAMBLE = f"""
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
sys.path.append({str(Path(__file__).parents[2])!r})
import gymnasium, envkit
from envkit.vec import SubprocVecEnv
from tests.vec.envs import Count, Faulty, pid
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="this looks at processes as Linux shows them")
posix = pytest.mark.skipif(os.name != "posix", reason="this needs signals or fork")


def start(code, tmp_path=None, flags=(), **variables):
    """Run code from a file with no `__main__` guard, or with `python -c`. A variable that is None is left out."""
    code = PREAMBLE + textwrap.dedent(code)
    if tmp_path:
        (tmp_path / "script.py").write_text(code, encoding="utf-8")
    command = [sys.executable, *flags, *([tmp_path / "script.py"] if tmp_path else ["-c", code])]
    env = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, env=env, **pipes)


def assert_end(pids):
    for _ in range(600):
        try:
            pids = [each for each in pids if psutil.pid_exists(each) and psutil.Process(each).status() != "zombie"]
        except psutil.NoSuchProcess:
            continue
        if not pids:
            return
        time.sleep(0.05)
    raise AssertionError(f"still running: {pids}")


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def restart(envs, index=0):
    """Kill an env's worker, and have it replaced."""
    psutil.Process(envs.apply(lambda env: os.getpid(), index)[0]).kill()
    with pytest.warns(RuntimeWarning, match="Restarting"):
        envs.reset()


class Project:
    """A folder of the user's modules, which is on `sys.path`. Each may use `Count`."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, **modules):
        for name, text in modules.items():
            path = self.folder / f"{name.replace('__DOT__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            edited = path.stat().st_mtime + 2 if path.exists() else None
            path.write_text(f"from envkit.testing.envs import Count\n{textwrap.dedent(text)}", encoding="utf-8")
            if edited:  # Python tells an edit by the file's size and time, to the second.
                os.utime(path, (edited, edited))
        importlib.invalidate_caches()

    def load(self, **modules):
        """Write these modules, import them in order, and return the last."""
        self.write(**modules)
        return [importlib.import_module(name.replace("__DOT__", ".")) for name in modules][-1]

    def forget(self):
        for name, module in list(sys.modules.items()):
            if str(self.folder) in str(getattr(module, "__dict__", {}).get("__file__")) or name == "user_package":
                del sys.modules[name]
