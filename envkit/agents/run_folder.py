"""The files of one training run."""

from __future__ import annotations

import json
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock

from envkit.system.files import atomic_write
from envkit.version import VERSION as ENVKIT_VERSION

VERSION = 1  # Of the folder and of its checkpoints.


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.description, self.metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self.latest, self.best = self.path / "latest.ckpt", self.path / "best.ckpt"

    def logs(self) -> list[Path]:
        """The files that only grow."""
        return [*self.path.glob("*monitor.csv"), *self.path.glob(self.metrics.name)]

    def files(self) -> list[Path]:
        return [path for path in (*self.logs(), self.latest, self.best, self.description) if path.exists()]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system lifts the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"Another process is training in {self.path}. Stop it, or use another folder.") from None
        with lock:
            yield

    def read(self) -> dict[str, Any]:
        if not self.description.is_file():
            raise FileNotFoundError(f"{self.path} holds no run: it has no {self.description.name}.")
        try:
            description = json.loads(self.description.read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.description} is damaged ({error}).") from None
        return check_version(description, self.description)

    def write(self, description: dict[str, Any]) -> None:
        with atomic_write(self.description) as file:
            file.write(json.dumps({"version": VERSION, **description}, indent=2).encode() + b"\n")

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def log_sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.logs()}

    def rewind(self, sizes: dict[str, int]) -> None:
        """Drop what a killed run wrote after its checkpoint. Those steps are about to be taken and logged again."""
        for path in self.logs():
            os.truncate(path, min(path.stat().st_size, sizes.get(path.name, 0)))
        for path in self.path.glob(".*.ckpt.*.partial"):
            path.unlink()


def check_version(header: Any, path: Path) -> dict[str, Any]:
    if not isinstance(header, dict) or not isinstance(header.get("version"), int):
        raise ValueError(f"{path} was not written by envkit train.")
    if header["version"] > VERSION:
        raise ValueError(f"{path} has version {header['version']}, and this envkit reads {VERSION}. Upgrade envkit.")
    return header


def provenance() -> dict[str, Any]:
    """What is needed, beside the settings, to repeat a run."""
    libraries = {name: version(name) for name in ("torch", "numpy", "gymnasium", "ale-py")}
    checkout = Path(__file__).parents[2]
    return {
        "versions": {"python": platform.python_version(), "envkit": ENVKIT_VERSION, **libraries},
        "git_commit": {"envkit": _commit(checkout) if (checkout / ".git").exists() else None, "cwd": _commit(".")},
    }


def _commit(folder: str | Path) -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10).stdout.decode().strip()

    try:
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "-uno") else "")
    except (OSError, subprocess.SubprocessError):
        return None
