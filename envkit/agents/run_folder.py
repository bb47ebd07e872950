"""The files of one training run."""

import json
import os
import platform
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import filelock

from envkit.system.files import atomic_write
from envkit.version import VERSION as ENVKIT_VERSION

VERSION = 1  # Of the folder and of its checkpoints.
_LIBRARIES = ("torch", "numpy", "gymnasium", "ale-py")


class RunFolder:
    """A run's files. The folder may hold the user's own too, so none is ever changed because it matches a pattern."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.description, self.metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self.latest, self.best = self.path / "latest.ckpt", self.path / "best.ckpt"

    def files(self) -> list[Path]:
        """Whatever a new run would overwrite, or mix its episodes with."""
        named = (self.description, self.latest, self.best, self.metrics)
        return [*(path for path in named if path.exists()), *sorted(self.path.glob("*monitor.csv"))]

    def check_unused(self) -> None:
        if self.description.exists():
            raise FileExistsError(f"{self.path} already holds a run. Add --resume, or choose another --run-dir.")
        if found := self.files():
            raise FileExistsError(f"{self.path} already holds {found[0].name}. Move it, or choose another --run-dir.")

    def locked(self) -> filelock.AcquireReturnProxy:
        """Keep other trainers out. The system lifts the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"Another process is training in {self.path}. Stop it, or use another folder.") from None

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

    def has_checkpoint(self) -> bool:
        """False if the run died before its first checkpoint, so that starting it again loses nothing."""
        if not self.latest.exists() and self.read().get("checkpointed", True):  # Early runs did not record it.
            raise FileNotFoundError(f"{self.latest} is missing. Put it back, or start again in another --run-dir.")
        return self.latest.exists()

    def note_checkpoint(self) -> None:
        """Record that there has been a latest.ckpt, so that its loss is not mistaken for an early crash."""
        if not (description := self.read()).get("checkpointed"):
            self.write({**description, "checkpointed": True})

    def rewind(self, steps: int) -> None:
        """Drop what a killed run left: rows of metrics after `steps`, which it will log again, and torn checkpoints."""
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        try:
            kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["steps"] <= steps]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.metrics} was edited. Put the original back, or move the file away.") from None
        if kept != lines:
            with atomic_write(self.metrics) as file:
                file.writelines(kept)
        for checkpoint in (self.latest, self.best):
            for path in self.path.glob(f".{checkpoint.name}.{'[0-9a-f]' * 8}.partial"):  # From `atomic_write`.
                path.unlink()


def check_version(header: Any, path: Path) -> dict[str, Any]:
    if not isinstance(header, dict) or not isinstance(header.get("version"), int):
        raise ValueError(f"{path} was not written by envkit train.")
    if header["version"] > VERSION:
        raise ValueError(f"{path} has version {header['version']}, and this envkit reads {VERSION}. Upgrade envkit.")
    return header


def provenance() -> dict[str, Any]:
    """What is needed, beside the settings, to repeat a run."""
    libraries = {name: each.version for name in _LIBRARIES for each in list(distributions(name=name))[:1]}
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
